"""Hugging Face folders that we write, as transformers reads them."""

import contextlib
import json
from random import Random

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import impl_numpy
from tests.support import TINY, run_cli
from tests.tiny_checkpoints import FAMILIES, TEXTS, edit_json, edit_tensors, reference_tokens
from tests.tiny_families import CASES, save_case
from triptych import InputError, TransformerConfig, export, init_weights, load, load_config, save
from triptych.training.subwords import train_tokenizer
from triptych.verify.agreement import step_error

SIZES = {"d_model": 24, "num_heads": 4, "d_ff": 40, "max_len": 32}
BOTH = TransformerConfig(
    **SIZES, src_vocab_size=300, tgt_vocab_size=300, num_encoder_layers=2, num_decoder_layers=3
)
DECODER = BOTH.replace(num_encoder_layers=0, norm_first=True, final_norm=True, output_bias=False)
ENCODER = BOTH.replace(num_decoder_layers=0, embedding_norm=True)
MODERN = load_config("modern", **SIZES, tgt_vocab_size=300, num_decoder_layers=3)
GEMMA = MODERN.replace(sandwich_norm=True, scale_embeddings=True, activation="gelu_tanh")
T5 = MODERN.replace(
    src_vocab_size=300, num_encoder_layers=2, num_kv_heads=4, positions="relative"
).replace(attention_scale=1.0)
SIGMOID = MODERN.replace(num_experts=4, d_expert=12, router_scores="sigmoid")
LATENT = {"num_kv_heads": None, "d_latent": 10, "d_shared_key": 4, "latent_norm_eps": 1e-6}
DELTA = MODERN.replace(mixer_pattern="da", qk_norm=True, attention_gate=True, delta_key_heads=2)
ACROSS = {"qk_norm": True, "qk_norm_across_heads": True}
OLMO = MODERN.replace(norm_first=False, norm_after_sublayer=True, **ACROSS)
LONG = {
    "rotary_short_factors": (1, 2, 3),
    "rotary_long_factors": (2, 4, 5),
    "rotary_scaling": "long",
}
LABELS = {"labels": ("no", "yes", "maybe")}

FROM_SCRATCH = {
    "paper": ("marian", BOTH.replace(tie_embeddings="all", output_bias=False)),
    "tiny": ("marian", TINY),
    "no-biases": ("marian", BOTH.replace(attention_bias=False, norm_bias=False, src_pad_id=None)),
    "tied-inputs": ("marian", BOTH.replace(tie_embeddings="inputs", positions="learned")),
    "tied-decoder": ("marian", BOTH.replace(tie_embeddings="decoder")),
    "pre-norm": ("pegasus", BOTH.replace(norm_first=True, final_norm=True, tie_embeddings="all")),
    "pre-norm-untied": ("pegasus", BOTH.replace(norm_first=True, final_norm=True)),
    "normed-embedding": ("bart", BOTH.replace(embedding_norm=True, tie_embeddings="all")),
    "bart-untied": ("bart", BOTH.replace(embedding_norm=True, positions="learned")),
    "t5": ("t5", T5.replace(tie_embeddings="all", logit_scale=24**-0.5, activation="gelu")),
    "t5-untied": ("t5", T5.replace(tie_embeddings="none", gated_feed_forward=False)),
    "t5-tied-unscaled": ("t5", T5.replace(tie_embeddings="all")),
    "t5-tied-decoder": ("t5", T5.replace(tie_embeddings="decoder", logit_scale=24**-0.5)),
    "t5-encoder": ("t5", T5.replace(num_decoder_layers=0)),
    "sinusoids": ("gpt2", DECODER.replace(tie_embeddings="decoder")),
    "neighbours": ("gpt_neox", DECODER.replace(positions="rotary", rotary_fraction=0.7)),
    "modern": ("llama", MODERN),
    "llama3": ("llama", MODERN.replace(rotary_scaling="llama3", rotary_factor=4.0, head_size=16)),
    "yarn": ("llama", MODERN.replace(rotary_scaling="yarn", rotary_factor=4.0)),
    "window": ("mistral", MODERN.replace(window=3)),
    "some-windows": ("ministral", MODERN.replace(window=3, window_pattern="wf")),
    "experts": ("mixtral", MODERN.replace(num_experts=3, d_expert=12)),
    "qkv-biases": ("qwen2", MODERN.replace(attention_bias=True, attention_output_bias=False)),
    "qk-norm": ("qwen3", MODERN.replace(qk_norm=True, positions="rotary", window=3)),
    "some-experts": ("qwen3_moe", MODERN.replace(qk_norm=True, num_experts=3, expert_pattern="de")),
    "caps": ("gemma2", GEMMA.replace(attention_cap=1.5, logit_cap=2.5, attention_scale=0.2)),
    "gemma3": ("gemma3_text", GEMMA.replace(qk_norm=True, window=3, window_pattern="wf")),
    "gemma3-scaled": (
        "gemma3_text",
        GEMMA.replace(qk_norm=True, window=3, window_pattern="wf", rotary_base=50.0).replace(
            rotary_scaling="linear", rotary_factor=4.0
        ),
    ),
    "encoder": ("bert", ENCODER),
    "no-segments": ("distilbert", ENCODER.replace(layer_norm_eps=1e-12)),
    "counted": ("roberta", ENCODER.replace(positions_skip_padding=True, type_vocab_size=1)),
    "multipliers": ("granite", MODERN.replace(residual_scale=0.5, logit_scale=0.3)),
    "no-positions": ("granitemoehybrid", MODERN.replace(positions="none")),
    "some-positions": ("smollm3", MODERN.replace(rotary_pattern="rn")),
    "norms-after": ("olmo2", OLMO.replace(positions="rotary")),
    "norms-after-windows": ("olmo3", OLMO.replace(window=3, window_pattern="wf")),
    "long": ("phi3", MODERN.replace(**LONG, rotary_original_len=6)),
    "latent": ("deepseek_v3", SIGMOID.replace(**LATENT, expert_groups=2, expert_pattern="dee")),
    "latent-sharpened": (
        "deepseek_v3",
        MODERN.replace(**LATENT, rotary_scaling="yarn", rotary_factor=4.0, attention_scale=0.5),
    ),
    "shared-expert": ("glm4_moe", SIGMOID.replace(d_shared_expert=24, expert_scale=2.0)),
    "sigmoid": ("minimax_m2", SIGMOID.replace(**ACROSS)),
    "sinks": ("gpt_oss", MODERN.replace(num_experts=3, attention_sinks=True, gate_limit=0.5)),
    "delta": ("qwen3_5_text", DELTA.replace(positions="rotary")),
    "delta-alone": ("qwen3_5_text", DELTA.replace(mixer_pattern="d")),
    "delta-experts": ("qwen3_5_moe_text", DELTA.replace(num_experts=3)),
    "delta-some-experts": ("qwen3_next", DELTA.replace(num_experts=3, expert_pattern="ed")),
    "states": ("llama", MODERN.replace(task_head="states")),
    "decoder-labels": ("llama", MODERN.replace(task_head="sequence", **LABELS)),
    "text-labels": ("bert", ENCODER.replace(task_head="sequence", pooler="tanh", **LABELS)),
    "token-labels": ("bert", ENCODER.replace(task_head="tokens", **LABELS)),
}

CHANGES = {
    **{key: [False, True] for key, value in BOTH if isinstance(value, bool)},
    "d_model": [20, 30, 32],
    "num_heads": [1, 2, 3, 6],
    "num_kv_heads": [None, 1, 2],
    "head_size": [None, 2, 8, 10],
    "num_encoder_layers": [0, 1, 4],
    "num_decoder_layers": [0, 1, 5],
    "src_vocab_size": [19, 300],
    "tgt_vocab_size": [19, 300],
    "src_pad_id": [None, 1, 2],
    "tgt_pad_id": [None, 1],
    "dropout": [0.0, 0.3],
    "activation": ["relu", "gelu", "gelu_tanh", "silu"],
    "positions": ["sinusoidal", "learned", "rotary", "rotary_halves", "relative", "none"],
    "position_offset": [0, 3],
    "type_vocab_size": [0, 3],
    "tie_embeddings": ["none", "decoder", "inputs", "all"],
    "layer_norm_eps": [1e-12, 1e-2],
    "attention_output_bias": [False, True],
    "attention_scale": [1.0, 0.25, 0.3],
    "rotary_base": [50.0],
    "rotary_fraction": [0.5],
    "rotary_scaling": ["linear", "llama3", "yarn"],
    "rotary_factor": [0.5, 3.0],
    "rotary_original_len": [8, 64],
    "rotary_magnitude": [1.3],
    "relative_buckets": [5, 8],
    "window": [None, 1, 2, 4],
    "window_pattern": ["w", "f", "fw"],
    "window_rotary_base": [20.0],
    "logit_cap": [2.0],
    "logit_scale": [1.0, 0.5],
    "num_experts": [0, 2, 4],
    "experts_per_token": [1, 2],
    "expert_pattern": ["d", "ed"],
    "rotary_pattern": ["r", "n", "nr"],
    "mixer_pattern": ["a", "d", "ad"],
    "delta_heads": [2, 6],
    "delta_value_size": [3],
    "delta_taps": [1, 2],
    "d_query_latent": [7],
    "value_head_size": [5],
    "gate_sharpness": [1.0],
    "embedding_scale": [2.0],
    "residual_scale": [0.7],
    "router_scores": ["softmax", "sigmoid"],
    "expert_groups": [1, 2, 4],
    "groups_per_token": [1, 2],
    "expert_scale": [1.5],
    "d_shared_expert": [None, 12, 40],
    "task_head": ["none", "states", "sequence", "tokens", "spans"],
    "pooler": ["none", "tanh", "relu"],
}


def opened(folder):
    """The class that config.json names, which must find each of its tensors and no other."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_outputs(ours, folder, tolerance=1e-5):
    config, theirs = ours.config, opened(folder)
    ids = np.random.default_rng(0).integers(3, 18, (2, 9))  # no model's padding
    arguments = dict.fromkeys(("src" if x == "encoder" else "tgt" for x in config.stacks), ids)
    inputs = dict.fromkeys(["input_ids", "decoder_input_ids"][: len(arguments)], torch.tensor(ids))
    if config.task_head == "sequence" and theirs.config.pad_token_id is None:
        theirs.config.pad_token_id = 0  # or it takes no batches
    with torch.no_grad():
        has_logits = config.has_decoder or config.num_labels
        outputs = (theirs if has_logits else theirs.base_model)(**inputs)
    expected = torch.stack(outputs[:2], -1) if config.task_head == "spans" else outputs[0]
    assert step_error("output", ours(**arguments), expected.numpy(), ids < 0, ids < 0) < tolerance


def assert_same_tensors(folder, original):
    written, stored = (load_file(path / "model.safetensors") for path in (folder, original))
    if not load_config(original).output_bias:  # then it is a buffer of zeros
        stored.pop("final_logits_bias", None)
    torch.testing.assert_close(written, stored, rtol=0, atol=0)


def random_model(config, seed=0, dtype="float32"):
    return impl_numpy.Transformer.from_weights(config, init_weights(config, seed, dtype))


# One of each stored form.
FORMS = ("mixtral", "gemma3-with-images", "gpt-neox", "t5", "roberta", "pegasus", "phi3", "gpt-oss")
FORMS += ("deepseek-plain-query", "qwen3-next")


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[] if x in FORMS else pytest.mark.slow) for x in CASES]
)
def test_every_family_gets_its_tensors_and_config_back_by_way_of_our_format(tmp_path, case):
    save_case(case, tmp_path / "original")
    save(load(tmp_path / "original", "numpy"), tmp_path / "ours")
    export(tmp_path / "ours", tmp_path / "out")
    assert_same_tensors(tmp_path / "out", tmp_path / "original")
    tables = [json.loads((tmp_path / x / "config.json").read_text()) for x in ("out", "original")]
    assert tables[0] == tables[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokenizer_and_the_settings_come_back_too(checkpoints, tmp_path, family):
    ours = load(checkpoints[family], "numpy", optimize=False)
    export(ours, tmp_path)
    assert_same_tensors(tmp_path, checkpoints[family])
    assert_same_outputs(ours.model, tmp_path)
    written, original = map(
        transformers.AutoTokenizer.from_pretrained, (tmp_path, checkpoints[family])
    )
    assert written(TEXTS, text_target=TEXTS) == original(TEXTS, text_target=TEXTS)
    assert not ours.config.has_decoder or load(tmp_path, "numpy").settings == ours.settings


def test_stacked_experts_stay_stacked(tmp_path):
    save_case("mixtral", tmp_path / "original", save_original_format=False)
    export(tmp_path / "original", tmp_path / "out")
    assert_same_tensors(tmp_path / "out", tmp_path / "original")


@pytest.mark.parametrize("case", FROM_SCRATCH)
def test_a_model_from_scratch_becomes_the_family_that_can_express_it(tmp_path, case):
    model_type, config = FROM_SCRATCH[case]
    model = random_model(config)
    assert export(model, tmp_path).model_type == model_type
    assert_same_outputs(model, tmp_path)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (MODERN.replace(parallel_sublayers=True), "parallel_sublayers = True"),
        (MODERN.replace(output_bias=True), "output_bias = True .* llama, has output_bias = False"),
        (GEMMA.replace(logit_scale=0.5), "logit_scale = 0.5"),
        (MODERN.replace(rotary_magnitude=1.3), "rotary_magnitude = 1.3"),
        (BOTH.replace(positions="rotary"), "positions = 'rotary'"),
        (BOTH.replace(layer_norm_eps=1e-3), "layer_norm_eps = 0.001"),
        (load_config("encoder"), "embedding_norm = False"),
    ],
)
def test_the_field_that_no_family_can_express_is_named(tmp_path, config, words):
    with pytest.raises(InputError, match=words):
        export(config, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_any_implementations_model_is_exported_in_its_own_dtype(backend, tmp_path):
    config = FROM_SCRATCH["normed-embedding"][1]
    with backend.running("float64"):
        export(backend.build(config, init_weights(config, dtype="float64")), tmp_path)
    assert_same_outputs(random_model(config, dtype="float64"), tmp_path, 1e-11)


def test_a_fine_tuned_model_keeps_its_heads_and_a_tied_one_follows_the_table(copy, tmp_path):
    table, head = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
    edit_tensors(folder := copy("bert"), lambda x: {k: v.half() for k, v in x.items()})
    edit_tensors(folder, lambda tensors: tensors | {head: tensors[table]})
    edit_json(folder / "config.json", dtype="float16")
    before, loaded = load_file(folder / "model.safetensors"), load(folder, optimize=False)
    (folder / "model.safetensors").unlink()
    with torch.no_grad():
        loaded.model.encoder.embedding.tokens.weight += 1e-4  # which float16 cannot hold
    export(loaded, tmp_path / "out")

    after = load_file(tmp_path / "out" / "model.safetensors")
    changed = dict.fromkeys([table, head], before[table].float() + 1e-4)
    torch.testing.assert_close(after, before | changed, rtol=0, atol=0)
    assert opened(tmp_path / "out").dtype == torch.float32


@pytest.mark.parametrize("changes", [{"num_decoder_layers": 1}, {"tie_embeddings": "none"}])
@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_overrides_reach_the_original_config(checkpoints, tmp_path, family, changes):
    export(checkpoints[family], tmp_path, overrides=changes)
    ours = load(checkpoints[family], "numpy", optimize=False, overrides=changes)
    assert_same_outputs(ours.model, tmp_path)


@pytest.mark.slow
def test_a_run_translates_in_transformers_as_it_does_here(tmp_path):
    assert run_cli("train", "--out", tmp_path / "run", "--steps", 60).status == 0
    answer = run_cli("export", tmp_path / "run", tmp_path / "out", "--json")
    assert answer.json["model_type"] == "pegasus"
    ours, texts = load(tmp_path / "run", "numpy"), ["dreihundertzwölf", " zwei </s> elf "]
    theirs = opened(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    expected = [reference_tokens(*theirs, text) for text in texts]
    assert [result.tokens for result in ours.stream(texts)] == expected
    assert ours.generate(texts) == theirs[1].batch_decode(expected, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2"], ids=["from scratch", "fine-tuned"])
def test_a_language_models_run_writes_in_transformers_as_it_does_here(copy, tmp_path, model_type):
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS * 400))
    start = ["--from", copy("gpt2")] if model_type == "gpt2" else ["--set", "d_model=32"]
    run = ["--corpus", tmp_path / "corpus.txt", "--out", tmp_path / "run", "--steps", 3]
    answer = run_cli("train", *run, *start)
    assert answer.status == 0, answer
    assert export(tmp_path / "run", tmp_path / "out").model_type == model_type
    ours = load(tmp_path / "run", "numpy", optimize=False)
    assert_same_outputs(ours.model, tmp_path / "out")
    theirs = opened(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs[1](TEXTS[0]).input_ids == ours.tokenizer.encode(TEXTS[0]).ids
    greedy = {"max_new_tokens": 8, "do_sample": False}
    (result,) = load(tmp_path / "run", "numpy").stream(TEXTS[0], **greedy)
    assert result.tokens == reference_tokens(*theirs, TEXTS[0], **greedy)


@pytest.mark.parametrize("case", ["modern", "window", "qk-norm", "paper", "t5", "sinusoids"])
def test_a_learned_tokenizer_gives_the_same_ids_whatever_the_family(tmp_path, case):
    learned = train_tokenizer(TEXTS, 300)
    export(FROM_SCRATCH[case][1], tmp_path, tokenizer=learned)
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), " Two <s> dogs , 12 ü\n"
    learned.encode_special_tokens = True
    assert dict(theirs(text)).keys() == {"input_ids", "attention_mask"}
    assert theirs(text).input_ids == learned.encode(text).ids
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == 2


def test_a_tokenizer_that_transformers_would_misread_is_refused(tmp_path):
    with pytest.raises(InputError, match="Qwen2Tokenizer, which gives other token ids"):
        export(FROM_SCRATCH["qkv-biases"][1], tmp_path, tokenizer=train_tokenizer(TEXTS, 300))


@pytest.mark.parametrize("has_named_one", [False, True])
def test_chat_templates_survive_saving_and_exporting(copy, tmp_path, has_named_one):
    expected = "{% for x in messages %}{{ x.role }}: {{ x.content }}<|endoftext|>{% endfor %}"
    (folder := copy("gpt2")).joinpath("chat_template.jinja").write_text(expected)
    if has_named_one:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
        expected = {"default": expected, "tool_use": "tools"}
    save(load(folder, "numpy"), tmp_path / "ours")
    export(tmp_path / "ours", tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == expected


def test_the_pooling_of_sentence_transformers_survives_and_is_replaced(copy, tmp_path):
    folder, out = copy("bert"), tmp_path / "out"
    files = {
        "modules.json": json.dumps([{"path": x} for x in ("", "1_Pooling", "2_Dense", "3_Norm")]),
        "config_sentence_transformers.json": '{"prompts": {"query": "query: "}}',
        "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
        "2_Dense/model.safetensors": "weights",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    save(load(folder, "numpy"), tmp_path / "ours")
    export(tmp_path / "ours", out)
    assert {name: (out / name).read_text() for name in files} == files
    export(copy("gpt2"), out, overwrite=True)
    assert not any((out / name.partition("/")[0]).exists() for name in files)


def dropouts(folder):
    modules = opened(folder).modules()
    return {module.p for module in modules if isinstance(module, torch.nn.Dropout)}


def test_a_dropout_of_zero_reaches_every_key_of_the_original(checkpoints, tmp_path):
    export(checkpoints["gpt2"], tmp_path, overrides={"dropout": 0.0})
    assert dropouts(tmp_path) == {0}


def random_config(random):
    """One that some family can express, with a few of its fields changed at random."""
    while True:
        _, config = random.choice(list(FROM_SCRATCH.values()))
        keys = random.sample(sorted(CHANGES), random.randint(1, 4))
        with contextlib.suppress(InputError):
            return config.replace(**{key: random.choice(CHANGES[key]) for key in keys})


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3))])
def test_every_export_behaves_the_same_in_transformers_or_is_refused_unwritten(tmp_path, seed):
    random, written = Random(seed), 0
    for folder in (tmp_path / str(number) for number in range(40)):
        model = random_model(random_config(random))
        print(model.config.model_dump(exclude_defaults=True))
        try:
            export(model, folder)
        except InputError:
            assert not folder.exists()
            continue
        written += 1
        assert_same_outputs(model, folder)
        assert dropouts(folder) <= {0, model.config.dropout}
        assert_same_greedy_tokens(model, folder)
    assert written >= 15


def assert_same_greedy_tokens(ours, folder):
    if ours.config.predicts_tokens:
        prompt, settings = torch.arange(3, 12)[None], {"max_new_tokens": 4}
        tokens = opened(folder).generate(prompt, attention_mask=prompt > 0, **settings)[0].tolist()
        expected = tokens[1 if ours.config.has_encoder else 9 :]
        assert load(folder, "numpy").generate_tokens(prompt.tolist(), **settings) == [expected]


@pytest.mark.parametrize("write", [save, export])
def test_a_tokenizer_may_be_given_in_any_form(checkpoints, tmp_path, write):
    folder = checkpoints["gpt2"]
    loaded = load(folder, "numpy", optimize=False)
    theirs, file = transformers.AutoTokenizer.from_pretrained(folder), folder / "tokenizer.json"
    theirs.save_pretrained(tmp_path / "alone")
    forms = [loaded.tokenizer, theirs, tokenizers.Tokenizer.from_file(str(file)), file]
    for index, given in enumerate([*forms, tmp_path / "alone", loaded, folder]):
        write(loaded.model, tmp_path / str(index), tokenizer=given)
        written = load(tmp_path / str(index), "numpy")
        assert written.tokenizer.encode(TEXTS[0]).ids == theirs(TEXTS[0]).input_ids
    assert written.settings == loaded.settings

    for given, words in [(7, "not int"), ("tiny", "no tokenizer in tiny"), (theirs, "ulary 41")]:
        with pytest.raises(InputError, match=words):
            write(random_model(TINY), tmp_path / "refused", tokenizer=given)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "source.spm"])
def test_one_file_of_a_tokenizer_is_not_called_damaged(checkpoints, tmp_path, name):
    with pytest.raises(InputError, match="only a part of a tokenizer: name its folder"):
        export("tiny", tmp_path / "out", tokenizer=checkpoints["marian"] / name)


def test_only_an_earlier_export_is_overwritten_and_only_when_asked(copy, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    published, out, native = copy("gpt2"), tmp_path / "out", tmp_path / "native"
    export(published, out)
    save(random_model(TINY), native)
    before, broken = contents(), random_model(TINY)
    broken.output.bias[0] = np.nan
    for model, folder, overwrite, words in [
        (published, out, False, "not empty"),
        (published, published, True, "did not write"),
        (published, native, True, "did not write"),
        (published, out / "config.json", True, "not a folder"),
        ("tiny", out, True, "holds a tokenizer"),
        (broken, tmp_path / "new", True, "output.bias holds NaN"),
        (None, tmp_path / "new", True, "not NoneType"),
    ]:
        with pytest.raises(InputError, match=words):
            export(model, folder, overwrite=overwrite)
    assert contents() == before

    export(copy("bert"), out, overwrite=True)
    assert opened(out).config.model_type == "bert"
    assert not (out / "generation_config.json").exists()


def test_the_command_says_what_it_has_changed(tmp_path):
    answer = run_cli("export", "tiny", tmp_path)
    assert answer.status == 0
    for words in ("Exported as marian", "weights are random", "positions = 'sinusoidal_halves'"):
        assert words in " ".join(answer.out.split())
    assert run_cli("export", "tiny", tmp_path).status == 2


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "google-bert/bert-base-uncased"],
)
def test_a_real_checkpoint_comes_back(tmp_path, name):
    ours = load(name, "numpy")
    save(ours, tmp_path / "ours")
    export(tmp_path / "ours", tmp_path / "out")
    model = transformers.AutoConfig.from_pretrained(name).architectures[0]
    kind = getattr(transformers, model)
    original = kind.from_pretrained(name, dtype=torch.float32)
    written, report = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(written.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert not ours.config.has_decoder or load(tmp_path / "out", "numpy").settings == ours.settings
    first, second = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "out", name))
    assert (first(TEXTS), first.chat_template) == (second(TEXTS), second.chat_template)
