"""A user's program, written against commit 12c6f0a: each use returns what it observed.

It imports public names only, so it runs on that commit and on every later one. Do not change it to
make a test pass. `record.py` says how the answers were recorded.
"""

import contextlib
import inspect
import io
import json
import re
import runpy
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np

import triptych

SAMPLES = Path(__file__).with_name("samples")
PAPER, OTHER = str(SAMPLES / "config.toml"), str(SAMPLES / "config.json")  # no field is equal
BERT, MARIAN = str(SAMPLES / "bert"), str(SAMPLES / "marian")
CHECKPOINT = str(SAMPLES.parents[1] / "checkpoints" / "format_1")
RUN = str(SAMPLES.parents[1] / "training" / "run_v1")
RESULTS = str(SAMPLES.parents[1] / "benchmarking" / "results_v1.json")

IMPLS = ("torch", "flax", "numpy")
COMMANDS = ("bench", "check", "compare", "count", "generate", "report", "show", "train")
TEXTS = ["Two dogs play in the snow.", "A child sleeps."]
SRC, TGT = np.array([[5, 8, 2, 9], [7, 3, 0, 0]]), np.array([[1, 4, 6], [1, 9, 0]])

USES = {}  # by name: the function, and whether it is slow


def use(*variants, slow=False, uses=USES):
    """Register a use. Its variants, such as the implementations, must all observe the same."""

    def register(function):
        for variant in variants:
            uses[f"{function.__name__}-{variant}"] = partial(function, variant), slow
        if not variants:
            uses[function.__name__] = function, slow
        return function

    return register


def run(command, *arguments, stdin=b""):
    """The exit status and standard output of `python -m triptych`. Only `command` is split."""
    out = io.StringIO()
    argv = ["triptych", *command.split(), *map(str, arguments)]
    with (
        mock.patch.multiple(sys, argv=argv, stdin=io.TextIOWrapper(io.BytesIO(stdin))),
        contextlib.redirect_stdout(out),
    ):
        try:
            runpy.run_module("triptych", run_name="__main__")
        except SystemExit as end:
            return end.code, out.getvalue()


def run_json(command, *arguments):
    status, out = run(command, *arguments, "--json")
    return json.loads(out) | {"exit status": status}


def loosely(value, keys):
    """`value`, with only the type of whatever lies under these keys: prose, times and the like."""
    if isinstance(value, list):
        return [loosely(item, keys) for item in value]
    if isinstance(value, dict):
        return {k: kind(v) if k in keys.split() else loosely(v, keys) for k, v in value.items()}
    return value


def kind(value):
    return "a number" if type(value) in (int, float) else f"a {type(value).__name__}"


def attributes(result, names):
    return {name: getattr(result, name) for name in names.split()}


def present(names):
    """Names to which more may be added, in any order."""
    return dict.fromkeys(names, True)


def without(table, keys):
    return {key: value for key, value in table.items() if key not in keys.split()}


def digest(array):
    """The shape, and a sum that changes if a value changes or moves."""
    array = np.array(array.tolist(), float)
    return [*array.shape, float(array.ravel() @ np.cos(np.arange(array.size)) / array.size**0.5)]


def refusal(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return [isinstance(error, base) for base in (triptych.InputError, ValueError)]


def array_maker(impl):
    module = {"torch": "torch", "flax": "jax.numpy", "numpy": "numpy"}[impl]
    return import_module(module).asarray


def build(impl, model, **overrides):
    config = triptych.load_config(model, **overrides)
    weights = triptych.init_weights(config, seed=1, dtype="float32")
    return import_module(f"impl_{impl}").Transformer.from_weights(config, weights)


def signature(function):
    """Each argument's place, if it can be given by place, and its default."""
    found = {}
    for place, (name, argument) in enumerate(inspect.signature(function).parameters.items()):
        if name not in ("self", "record") and "VAR" not in argument.kind.name:
            found[name] = {} if argument.kind.name == "KEYWORD_ONLY" else {"place": place}
            if isinstance(argument.default, str | int | float | None):
                found[name]["default"] = argument.default
    return found


# Names and flags


@use()
def functions():
    found = {name: getattr(triptych, name) for name in triptych.__all__}
    return {k: signature(v) if inspect.isfunction(v) else {} for k, v in found.items()}


@use(*IMPLS)
def implementation_names(impl):
    module = import_module(f"impl_{impl}")
    methods = ("from_weights", "encode", "decode", "trace")
    masks = [name for name in module.__all__ if name.startswith("create_")]
    return {
        "all": present(module.__all__),
        **{name: signature(getattr(module.Transformer, name)) for name in methods},
        **{name: signature(getattr(module, name)) for name in masks},
    }


@use()
def flags():
    helps = {command: run(command, "--help")[1] for command in COMMANDS}
    option = r"(?:^  |, | / )(--?[a-z][\w-]*)"
    return {command: present(re.findall(option, text, re.M)) for command, text in helps.items()}


@use()
def refusals():
    model = build("numpy", PAPER)
    commands = ("count ./absent.toml", "count tiny --set d_model=7", "show x", "compare --x")
    return {
        "config": refusal(triptych.TransformerConfig, src_vocab_size=5, tgt_vocab_size=5, x=1),
        "id": refusal(model, SRC + 13, TGT),
        "weights": refusal(type(model).from_weights, model.config, {}),
        "commands": [run(command) for command in commands],
    }


# Configs and models


@use()
def configs():
    config = triptych.TransformerConfig(src_vocab_size=1000, tgt_vocab_size=1200)
    defaults, presets = dict(config), ("base", "big", "tutorial", "encoder", "tiny")
    loaded = {Path(x).name: dict(triptych.load_config(x)) for x in (*presets, PAPER, OTHER)}
    return {
        "defaults": defaults,
        **{name: dict(sorted(x.items() - defaults.items())) for name, x in loaded.items()},
        "d_head": config.replace(num_heads=4).d_head,
        "hashable": config in {config.replace()},
        "overridden": triptych.load_config("big", dropout=0.2).dropout,
    }


@use()
def weights():
    found = {}
    for model in (PAPER, OTHER):
        made = triptych.init_weights(triptych.load_config(model), seed=1, dtype="float64")
        found[Path(model).name] = [[name, *digest(made[name])] for name in sorted(made)]
    return found


@use(*IMPLS)
def masks(impl):
    module, array = import_module(f"impl_{impl}"), array_maker(impl)
    made = [
        module.create_padding_mask(array(SRC), pad_token_id=2),
        module.create_future_mask(3, device=None),
        *module.create_masks(array(SRC), array(TGT), src_pad_id=0, tgt_pad_id=9),
    ]
    return {"masks": [mask.tolist() for mask in made]}


@use(*IMPLS)
def model(impl):
    module, array = import_module(f"impl_{impl}"), array_maker(impl)
    paper, other = build(impl, PAPER), build(impl, OTHER)
    src, tgt = array(SRC), array(TGT)
    keywords = {
        "src_padding": array(SRC == 3),
        "tgt_padding": array(TGT == 4),
        "src_types": array(SRC % 2),
        "tgt_positions": array(TGT),
    }
    given = triptych.init_weights(paper.config, seed=1)
    parts = "total embedding attention feed_forward layer_norm output"
    return {
        "call": digest(paper(src, tgt)),
        "trace": {name: digest(value) for name, value in paper.trace(src, tgt).items()},
        "decode": digest(paper.decode(tgt, paper.encode(src), module.create_padding_mask(src))),
        "keywords": {k: digest(v) for k, v in other.trace(src, tgt, **keywords).items()},
        "encoder": digest(build(impl, PAPER, num_decoder_layers=0, activation="silu")(src)),
        "decoder": digest(build(impl, PAPER, num_encoder_layers=0, activation="gelu")(tgt=tgt)),
        "optimize": digest(module.optimize(paper)(src, tgt)[0]),
        "to_weights": all(np.array_equal(given[k], v) for k, v in paper.to_weights().items()),
        "count": attributes(module.count_parameters(other.config), parts),
    }


@use()
def state_dict():
    make = import_module("impl_torch").Transformer
    states = {Path(x).name: make(triptych.load_config(x)).state_dict() for x in (PAPER, OTHER)}
    return {name: sorted([k, *v.shape] for k, v in x.items()) for name, x in states.items()}


@use()
def nnx_state():
    from flax import nnx

    found = {}
    for name in (PAPER, OTHER):
        make = partial(import_module("impl_flax").Transformer, triptych.load_config(name))
        model = nnx.eval_shape(lambda make=make: make(rngs=nnx.Rngs(0)))
        state = nnx.to_flat_state(nnx.state(model, nnx.Param))
        found[Path(name).name] = sorted([".".join(map(str, k)), *v.shape] for k, v in state)
    return found


# Checkpoints and generation


@use(*IMPLS)
def stored_checkpoints(impl):
    marian = triptych.load(MARIAN, impl, dtype=None, device="cpu", optimize=True, overrides=None)
    bert = triptych.load(BERT, impl=impl, optimize=False, overrides={"layer_norm_eps": 0.01})
    inputs = bert.tokenize([tuple(TEXTS)])
    return {
        "ids": marian.tokenize([*TEXTS, ">>deu<< A dog."])["src"].tolist(),
        "stream": [attributes(x, "text tokens truncated") for x in marian.stream(iter(TEXTS))],
        "pair": {name: value.tolist() for name, value in inputs.items()},
        "states": digest(bert.model(**inputs)),
        "d_model": bert.config.d_model,
    }


@use()
def generation_settings():
    marian = triptych.load(MARIAN, "numpy", dtype="float64")
    ends = {"eos_token_ids": [0, 20], "num_beams": 3}
    choices = [
        {"num_beams": 3, "min_new_tokens": 3},
        {**ends, "length_penalty": 0.1, "early_stopping": True},
        {**ends, "length_penalty": 3.0, "early_stopping": "never"},
        {"min_length": 4, "max_length": 5, "max_new_tokens": None},
        {"do_sample": True, "seed": 4},
        {"temperature": 2.0, "top_k": 9, "top_p": 0.8},
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 5.0},
        {"bad_words_ids": [[26, 18]], "suppress_tokens": [4, 36]},
        {"forced_bos_token_id": 7, "forced_eos_token_id": None},
        {"decoder_start_token_id": 3, "eos_token_id": 26},
        {"num_beams": 2, "renormalize_logits": True, "suppress_tokens": [26]},
    ]
    rows = marian.tokenize([TEXTS[1], "A dog."])["src"].tolist()
    return {
        "tokens": [marian.generate_tokens(rows, **{"max_new_tokens": 6} | x) for x in choices],
        "texts": marian.generate(TEXTS, batch_size=1, max_new_tokens=4),
        "cut": [x.truncated for x in marian.stream([TEXTS[0] * 9], truncate=True, max_length=2)],
    }


@use()
def saving():
    triptych.save(build("numpy", OTHER), "saved")
    bare = sorted(path.name for path in Path("saved").iterdir())
    again = refusal(triptych.save, build("numpy", OTHER), "saved")
    triptych.save(triptych.load(CHECKPOINT, "numpy"), "saved", overwrite=True)
    return {
        "bare": present(bare),
        "again": again,
        "files": present(path.name for path in Path("saved").iterdir()),
        "config": json.loads(Path("saved/config.json").read_text()),
        "generated": triptych.load("saved", "numpy").generate(TEXTS),
    }


@use()
def generate_command():
    Path("in.txt").write_text(f"{TEXTS[0] * 9}\n\n{TEXTS[1]}\n")
    generate = "generate --impl numpy --max-new-tokens 5"
    beams = "--num-beams 2 --min-new-tokens 2 --length-penalty 0.5 --no-repeat-ngram-size 2"
    sampling = "--sample --temperature 1.5 --top-k 9 --top-p 0.9 --seed 2"
    rest = "--no-sample --dtype float64 --device cpu --set norm_first=true"
    return {
        "file": run(f"{generate} {beams} --input in.txt --batch-size 2 --truncate", MARIAN),
        "stdin": run(f"{generate} {rest}", MARIAN, stdin=b"A dog.\n"),
        "json": run_json(f"{generate} {sampling}", MARIAN, "--text", TEXTS[0]),
    }


@use(slow=True)
def generate_in_all_three():
    rounded = triptych.load(MARIAN, "torch", dtype="bfloat16").generate(TEXTS, max_new_tokens=2)
    all_three = run_json("generate --impl all --max-new-tokens 3", MARIAN, "--text", TEXTS[0])
    return all_three | {"bfloat16": rounded}


# The tools


@use()
def count():
    options = "--batch-size 3 --src-len 7 --tgt-len 5 --memory 1MB --expect 1,681"
    printed = run_json(f"count {options} --set norm_first=true", PAPER)
    result = triptych.count(
        "base", batch_size=2, src_len=9, tgt_len=8, expect=44_140_544, memory=10**10, overrides={}
    )
    fields = "name batch_size src_len tgt_len flops memory largest_batch"
    rows = printed["rows"]
    return loosely(printed, "model description") | {
        "rows": {f"{row['section']}: {row['label']}": row for row in rows},
        "shapes": {step["name"]: step for step in printed["shapes"]},
        "stored": run_json("count", BERT)["stored"],
        "result": attributes(result, fields),
        "total": result.parameters.total,
        "explanations": [[x.description for x in each] for each in result.explanations],
        "shown": ["63,082,496" in text for text in (str(result), result._repr_html_())],
    }


def comparison(printed):
    outcomes = printed["implementations"]
    return without(loosely(printed, "model"), "config") | {
        "config": printed["config"]["d_model"],
        "implementations": outcomes | {x: without(outcomes[x], "errors") for x in IMPLS[:2]},
    }


@use()
def compare():
    options = "--batch-size 2 --src-len 4 --tgt-len 3 --seed 1 --device cpu --set dropout=0"
    result = triptych.compare(PAPER, dtype="float32", batch_size=2, src_len=4, tgt_len=3, seed=0)
    return comparison(run_json(f"compare {options}", PAPER)) | {
        "result": attributes(result, "ok dtype input_shapes"),
        "error": result.implementations["flax"].error,
        "shown": ["All three agree" in text for text in (str(result), result._repr_html_())],
    }


@use(slow=True)
def compare_on_text():
    translated = run_json("compare --dtype float64", MARIAN, "--text", TEXTS[0], "--target", "Hund")
    paired = run_json("compare", BERT, "--text", TEXTS[0], "--pair", TEXTS[1])
    called = triptych.compare(BERT, text=[tuple(TEXTS)], overrides={"dropout": 0.0})
    return comparison(translated) | {"pair": [paired["input_shapes"], called.input_shapes]}


@use(slow=True)
def compare_training():
    printed = run_json("compare --gradients --steps 3 --learning-rate 0.01", PAPER)
    return {key: printed[key] for key in ("ok", "gradients", "steps", "exit status")}


def diagnosis(printed):
    return without(loosely(printed, "verdict summary evidence fix ruled_out notes"), "config")


@use()
def check():
    ports = runpy.run_path(str(SAMPLES / "port.py"))
    config = triptych.load_config(PAPER, num_decoder_layers=0)
    result = triptych.check(ports["with_gelu"], config, seed=1)
    triptych.assert_matches(ports["right"], config, seed=1)
    fields = "ok verdict error tolerance first_divergence settings unexplained notes"
    cause = "id kind summary where evidence size fix settings"
    options = "--seed 1 --set num_decoder_layers=0 --model"
    return {
        "result": diagnosis(attributes(result, fields)),
        "config": result.config == config,
        "causes": [diagnosis(attributes(x, cause)) for x in result.causes],
        "json": diagnosis(run_json(f"check {options}", PAPER, f"{SAMPLES}/port.py:with_gelu")),
    }


@use(slow=True)
def check_unexplained():
    port = runpy.run_path(str(SAMPLES / "port.py"))["squared"]
    config = triptych.load_config(PAPER, num_decoder_layers=0)
    try:
        triptych.assert_matches(port, config)
    except AssertionError as error:
        rest = attributes(triptych.check(port, config).unexplained, "error where ruled_out")
        return {key: kind(value) for key, value in rest.items()} | {"said": "unexp" in str(error)}


@use(slow=True)
def check_module():
    model = build("torch", PAPER, num_decoder_layers=0)
    name = "encoder.embedding.tokens.weight"
    result = triptych.check_module(
        model,
        call=lambda model, src, tgt: model(src),
        num_heads=2,
        pairing={name: name},
        activation="relu",
    )
    return diagnosis(result.to_dict()) | {
        "attributes": [result.pairing[name], result.parameters.total, result.config.d_ff]
    }


@use()
def show():
    concepts = "masks positions attention feed-forward layers model counting cache"
    printed, listing = run_json("show attention"), triptych.show("attention")
    sources = printed["implementations"]
    return loosely(printed, "equations") | {
        "implementations": {
            impl: [kind(x["note"]), {k: kind(v) for k, v in x["code"][0].items()}]
            for impl, x in sources.items()
        },
        "concepts": [triptych.show(name).to_dict()["concept"] for name in concepts.split()],
        "shown": ["MultiHeadAttention" in text for text in (str(listing), listing._repr_html_())],
    }


@use(slow=True)
def report():
    options = "--dtype float64 --seed 1 --device cpu --set dropout=0 -o one.html"
    plots = "--benchmarks", RESULTS, "--training", RUN
    printed = run_json(f"report {options}", MARIAN, "--text", TEXTS[0], "--target", "Hund", *plots)
    result = triptych.report(MARIAN, "two.html", text=TEXTS[0], benchmarks=RESULTS, training=RUN)
    concepts = {name: each["findings"] for name, each in printed["concepts"].items()}
    return loosely(printed, "model bytes") | {
        "concepts": loosely(concepts, "figure"),
        "result": [result.ok, result.path.name, result.comparison.ok],
        "pages": [TEXTS[0] in Path(name).read_text("utf-8") for name in ("one.html", "two.html")],
    }


def training(folder, printed):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    latest = Path(folder, Path(folder, "latest").read_text().strip())
    found = {
        "result": printed,
        "metrics": [json.loads(line) for line in lines],
        "latest": latest.name,
        "files": present(path.name for path in latest.iterdir()),
        "state": json.loads((latest / "training.json").read_text()),
    }
    found["state"]["files"] = kind(found["state"]["files"])
    changing = "folder impl seconds tokens_per_second compilations hardware"
    return loosely(found, f"{changing} signature bleu_signature")


@use()
def stored_run():
    shutil.copytree(RUN, "run")
    result = triptych.train("run", impl="torch", overrides={"steps": 3}, resume=True)
    return training("run", result.to_dict()) | {
        "generated": triptych.load("run", "numpy").generate("sieben", max_new_tokens=3)
    }


@use("torch", "flax", slow=True)
def train(impl):
    Path("de").write_text("ein Hund\nzwei Hunde\nein Kind\n\n" * 4)
    Path("en").write_text("a dog\ntwo dogs\na child\nnone\n" * 4)
    files, recipe = {"src": "de", "tgt": "en", "val_src": "de", "val_tgt": "en"}, "recipe.toml"
    shutil.copy(SAMPLES / recipe, recipe)
    triptych.train("run", **files, impl=impl, recipe=recipe, model=PAPER, overrides={"steps": 1})
    options = f"--out run --impl {impl} --device cpu --processes 1 --process-id 0"
    new = f"--src de --tgt en --val-src de --val-tgt en --recipe {recipe} --seed 5 --set d_ff=8"
    status, _ = run(f"train {options} {new} --overwrite")
    return training("run", run_json(f"train {options} --resume --steps 3")) | {"first": status}


@use()
def stored_benchmark_results():
    from triptych.benchmarking import load_results, plot_results

    results = load_results(RESULTS)
    results.save("out")
    return results.to_dict() | {
        "fastest": attributes(results.workloads[0].timed()[0], "label median_seconds"),
        "figure": kind(plot_results(results)),
        "files": present(path.name for path in Path("out").iterdir()),
    }


@use(slow=True)
def bench():
    sizes = "--batch-size 2 --src-len 4 --rounds 1 --threads 1 --time-limit 300 --seed 1"
    forward = "--tgt-len 3 --padded --only numpy-tuned,torch-bfloat16 --bfloat16 --device cpu"
    tables = [
        run_json(f"bench {sizes} {forward} --set dropout=0 --out out", PAPER),
        run_json(f"bench {sizes} --new-tokens 3 --num-beams 2 --only numpy-tuned", PAPER),
        triptych.bench(PAPER, train=True, only="torch-tuned", rounds=1).to_dict(),
    ]
    keys = present([*tables[0], *tables[0]["machine"], *tables[0]["workloads"][0]["entries"][0]])
    races = [without(table["workloads"][0], "title error_measure") for table in tables]
    for race in races:
        race["entries"] = {x["name"]: [x["kind"], x["status"]] for x in race["entries"]}
    return {
        "keys": keys,
        "races": races,
        "files": present(path.name for path in Path("out").iterdir()),
    }
