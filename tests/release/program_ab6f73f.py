"""What commit ab6f73f added to the user docs, as a program. See program_12c6f0a.py."""

import json
import re
import runpy
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

import triptych

from . import program_12c6f0a as earlier
from .program_12c6f0a import (
    BERT,
    IMPLS,
    MARIAN,
    PAPER,
    SAMPLES,
    SRC,
    TEXTS,
    array_maker,
    attributes,
    build,
    digest,
    kind,
    loosely,
    present,
    refusal,
    run,
    run_json,
)

MODERN, SIDES = str(SAMPLES / "modern.toml"), str(SAMPLES / "sides.py")
CAPTURE = str(SAMPLES / "capture.safetensors")  # of `original` in sides.py, on X

X = np.sin(np.arange(12.0)).reshape(3, 4)
IDS = np.array([[5, 8, 2, 9, 1, 7, 3], [7, 3, 4, 6, 0, 0, 0]])
LIKE_T5 = {"positions": "relative", "relative_buckets": 8, "relative_max_distance": 6}
LIKE_NEOX = {"positions": "rotary", "norm_first": True, "parallel_sublayers": True}
SMALL_LLAMA = {"num_decoder_layers": 1, "tgt_vocab_size": 30, "d_model": 24, "d_ff": 8}

USES = {}
use = partial(earlier.use, uses=USES)

use()(earlier.functions)
use()(earlier.configs)
use(*IMPLS)(earlier.implementation_names)


@use()
def flags():
    helps = {name: run(name, "--help")[1] for name in (*earlier.COMMANDS, "diff", "export")}
    option = r"(?:^  |, | / )(--?[a-z][\w-]*)"
    return {command: present(re.findall(option, text, re.M)) for command, text in helps.items()}


@use()
def modern_weights():
    made = triptych.init_weights(triptych.load_config(MODERN), seed=1, dtype="float64")
    state = import_module("impl_torch").Transformer(triptych.load_config(MODERN)).state_dict()
    return {
        "preset": dict(triptych.load_config("modern")),
        "weights": [[name, *digest(made[name])] for name in sorted(made)],
        "state_dict": sorted([name, *value.shape] for name, value in state.items()),
    }


@use(*IMPLS)
def modern_model(impl):
    module, array = import_module(f"impl_{impl}"), array_maker(impl)
    model = build(impl, MODERN)
    return {
        "trace": {name: digest(value) for name, value in model.trace(tgt=array(IDS)).items()},
        "optimize": digest(module.optimize(model)(tgt=array(IDS))[0]),
        "like T5": digest(build(impl, PAPER, **LIKE_T5)(array(SRC), array(SRC))),
        "like NeoX": digest(build(impl, PAPER, **LIKE_NEOX)(array(SRC), array(SRC))),
        "count": module.count_parameters(model.config).total,
    }


@use()
def modern_generation():
    triptych.save(build("numpy", MODERN), "saved")
    loaded, prompts = triptych.load("saved", "numpy"), [[5, 8, 2, 9, 1], [7]]
    said = []
    marian = triptych.load(MARIAN, "numpy")
    text = marian.generate(TEXTS[0], num_beams=1, max_new_tokens=3, on_text=said.append)
    setting = "generate --impl numpy --max-new-tokens 4 --setting repetition_penalty=5"
    return {
        "config": json.loads(Path("saved/config.json").read_text()),
        "greedy": loaded.generate_tokens(prompts, max_new_tokens=6),
        "beams": loaded.generate_tokens(prompts, max_new_tokens=6, num_beams=3),
        "on_text": [text, said[-1]],
        "setting": run(setting, MARIAN, "--text", TEXTS[0]),
    }


@use()
def export():
    llama = triptych.export("modern", "llama", overrides=SMALL_LLAMA)
    status, _ = run("export", MARIAN, "marian")
    return {
        "type": llama.model_type,
        "logits": digest(triptych.load("llama", "numpy").model(tgt=IDS)),
        "again": refusal(triptych.export, BERT, "llama"),
        "inexpressible": refusal(triptych.export, MODERN, "other"),
        "command": [status, present(path.name for path in Path("marian").iterdir())],
        "generated": triptych.load("marian", "numpy").generate(TEXTS, max_new_tokens=3),
    }


@use()
def count():
    printed = run_json("count --batch-size 2 --tgt-len 3", MODERN)
    return {
        **{key: printed[key] for key in ("parameters", "active_parameters", "flops")},
        "shapes": {step["name"]: step["output"] for step in printed["shapes"]},
        "only": "Memory" in run("count tiny --only parameters")[1],
    }


@use(slow=True)
def compare():
    printed = run_json("compare --dtype float64", MODERN)
    fields = ("ok", "by_layers", "router_tie", "float32_divergence", "float32_error")
    flax = printed["implementations"]["flax"]
    return {key: printed[key] for key in fields} | {"paths": flax["path_errors"]}


@use()
def show():
    concepts = (
        "norms training-step rms-norm rotary relative-bias grouped-queries qk-norm window "
        "soft-caps gated-feed-forward experts sandwich-norm parallel-sublayers train rot g"
    )
    return {
        x: refusal(triptych.show, x) or run_json("show", x)["concept"] for x in concepts.split()
    }


def place(value):
    found = attributes(value, "line source shape dtype")
    return found | {"file": Path(value.file).name, "rest": [kind(value.module), len(value.callers)]}


@use()
def diff():
    sides = runpy.run_path(SIDES)
    np.savez("inputs.npz", x=X)
    wrong = triptych.diff(sides["original"], sides["transposed"], X, frameworks=("numpy", "numpy"))
    triptych.assert_same(sides["original"], sides["right"], X)
    printed = run_json("diff --inputs inputs.npz", f"{SIDES}:original", f"{SIDES}:transposed")
    documented = ["ok", "error", "tolerance", "first", "last", "patterns", "weights", "gradients"]
    return {
        "verdict": [wrong.ok, wrong.error > wrong.tolerance],
        "first": [place(wrong.first.original), place(wrong.first.port)],
        "json": [present(key for key in documented if key in printed), printed["exit status"]],
        "a model": triptych.diff(MARIAN, MARIAN, SRC, SRC, frameworks=("torch", "numpy")).ok,
    }


@use()
def stored_capture():
    sides = runpy.run_path(SIDES)
    triptych.capture(sides["original"], X, framework="numpy").save("again.safetensors")
    wrong = triptych.diff(CAPTURE, sides["transposed"])
    return {
        "right": [triptych.diff(x, sides["right"]).ok for x in (CAPTURE, "again.safetensors")],
        "wrong": [wrong.ok, place(wrong.first.original), place(wrong.first.port)],
        "command": run("diff", CAPTURE, f"{SIDES}:right")[0],
    }


@use()
def wrong_verdicts():
    """The release said that these agree. The record holds the right verdicts in its place."""
    pairs = {
        "ids one too low": (lambda x: x + 50_000, lambda x: x + 49_999, IDS),
        "a missing output": (lambda x: (x + 1, x * 2), lambda x: (x + 1,), X),
    }
    return {name: triptych.diff(*pair).ok for name, pair in pairs.items()}


@use()
def check_cache():
    sides, ids = runpy.run_path(SIDES), np.arange(1, 25)[None] ** 2 % 10
    right, wrong = (
        triptych.check_cache(sides["full"], sides[name], ids, framework="numpy")
        for name in ("step", "forgetful_step")
    )
    return {
        "right": attributes(right, "ok first_position"),
        "wrong": [wrong.ok, wrong.first_position, [cause.id for cause in wrong.causes]],
    }


@use(slow=True)
def language_model():
    Path("corpus.txt").write_text("".join(f"{n} dogs and {n * n} cats\n" for n in range(400)))
    sizes = {"vocab_size": 270, "context_length": 16, "batch_tokens": 64, "num_decoder_layers": 1}
    first = triptych.train("run", corpus="corpus.txt", overrides=sizes | {"steps": 2}).to_dict()
    tuned = "train --corpus corpus.txt --from run --out tuned --steps 1 --set context_length=16"
    changing = "folder seconds tokens_per_second compilations hardware sample"
    return {"first": loosely(first, changing), "tuned": loosely(run_json(tuned), changing)}
