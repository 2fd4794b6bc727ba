"""Checkpoints as transformers saves them give what transformers gives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import run_cli
from tests.tiny_checkpoints import (
    FAMILIES,
    TEXTS,
    edit_json,
    edit_tensors,
    load_reference,
    reference_output,
    reference_tokens,
    save_tiny,
)
from triptych import InputError, count, export, load, load_config
from triptych.models.running.backends import get_backend
from triptych.models.sources import resolve
from triptych.models.text_batches import teacher_forced_batch
from triptych.verify.agreement import step_error

PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


def assert_matches_transformers(folder, impl="numpy", texts=TEXTS, like=None):
    batch = teacher_forced_batch(resolve(folder), texts)
    reference, _ = load_reference(like or folder, dtype=torch.float32)
    expected = reference_output(reference, batch.arguments, batch)
    backend = get_backend(impl)
    output = backend.numpy(load(folder, impl).model(**backend.arrays(batch.arguments)))
    assert step_error("output", output, expected, batch.src_padding, batch.tgt_padding) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_match(checkpoints, backend, family):
    texts = PAIRS if family == "bert" else TEXTS
    assert_matches_transformers(checkpoints[family], backend.name, texts)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bart", {"tie_word_embeddings": False, "scale_embedding": True}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 20, "activation_function": "relu"}),
        ("gpt2", {"num_attention_heads": 2, "activation_function": "gelu_fast"}),
        ("marian", {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 90}),
    ],
)
def test_other_settings_match(tmp_path, family, changes):
    assert_matches_transformers(save_tiny(family, tmp_path / family, **changes))


@pytest.mark.parametrize(
    ("family", "renames"),
    [
        ("bart", {"model.": ""}),
        ("bart", {"model.shared": "model.decoder.embed_tokens"}),
        ("bart", {"model.shared": "lm_head"}),
        ("gpt2", {"transformer.": ""}),
        ("bert", {"bert.": "", "Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}),
    ],
)
def test_other_names_for_the_same_tensors(checkpoints, copy, family, renames):
    folder = copy(family)
    for old, new in renames.items():
        edit_tensors(folder, lambda t, a=old, b=new: {k.replace(a, b): v for k, v in t.items()})
    assert_matches_transformers(folder, like=checkpoints[family])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_other_file_forms(copy, form, dtype):
    folder = copy("bart")
    model, _ = load_reference(folder, dtype=dtype)
    model.final_logits_bias.normal_()  # usually zeros; honoured when it is not
    (folder / "model.safetensors").rename(folder / "elsewhere")
    if form == "shards":
        model.save_pretrained(folder, max_shard_size="20KB")
        assert len(list(folder.glob("model-*.safetensors"))) > 1
    else:
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_matches_transformers(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_count_accounts_for_every_stored_number_and_needs_only_the_config(copy, family):
    folder = copy(family)
    stored = sum(x.numel() for x in load_file(folder / "model.safetensors").values())
    result = count(folder)
    assert result.parameters.total + sum(x.size for x in result.stored.unused) == stored
    kinds = {"bart": {"buffer"}, "bert": {"pooler", "task head"}}.get(family, set())
    assert {tensor.kind for tensor in result.stored.unused} == kinds
    assert f"{stored:,}" in str(result)
    assert count(folder, expect=stored).explanations
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS pointer"):
        load(folder, "numpy")
    assert count(folder).parameters == count(folder / "config.json").parameters == result.parameters


def test_config_json_may_name_the_file_of_the_weights(copy, tmp_path):
    folder = copy("gpt2")
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_tensors(folder, lambda tensors: {name: 2 * x for name, x in tensors.items()})
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_matches_transformers(folder)
    export(folder, tmp_path / "out")
    assert_matches_transformers(folder, like=tmp_path / "out")


@pytest.mark.parametrize(
    "settings",
    [
        {"bos_token_id": -1, "decoder_start_token_id": -1, "eos_token_id": [0, -1]},
        {"suppress_tokens": [5, 100_000], "forced_eos_token_id": [7], "max_new_tokens": 4},
    ],
)
def test_generation_settings_that_transformers_takes_give_its_tokens(copy, settings):
    edit_json((folder := copy("gpt2")) / "generation_config.json", **settings)
    expected = reference_tokens(*load_reference(folder), TEXTS[0])
    assert next(load(folder, "numpy").stream(TEXTS[0])).tokens == expected


def test_a_checkpoints_max_new_tokens_is_a_bound_and_a_callers_must_fit(copy):
    path = copy("gpt2") / "generation_config.json"
    edit_json(path, max_new_tokens=10**12, eos_token_id=None)
    loaded = load(path.parent, "numpy")
    assert len(loaded.generate_tokens([[3] * 90])[0]) == loaded.config.max_len - 90
    with pytest.raises(InputError, match="96 new tokens and a prompt do not fit"):
        loaded.generate_tokens([[3]], max_new_tokens=96)


def generate(folder):
    return run_cli("generate", folder, "--text", "A child", "--impl", "numpy")


@pytest.mark.parametrize(
    ("family", "file", "changes", "words"),
    [
        ("bart", "config", {"model_type": "mamba"}, "'mamba' is not one of bart, bert, "),
        ("bart", "config", {"decoder_ffn_dim": 8}, "encoder_ffn_dim 40 and decoder_ffn_dim 8"),
        ("bart", "config", {"normalize_before": True}, "normalize_before"),
        ("bart", "config", {"activation_function": "mish"}, "'mish'"),
        ("bart", "config", {"encoder_layers": 3}, "not stored: encoder.layers.2"),
        ("bart", "config", {"encoder_layers": 1}, "no place for the stored model.encoder.layers.1"),
        ("bart", "config", {"d_model": 12}, "has shape"),
        ("bart", "config", {"auto_map": {"AutoModel": "x.Y"}}, "auto_map"),
        ("bert", "config", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bart", "config", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("bart", "config", {"transformers_weights": "../x.safetensors"}, "transformers_weights"),
        ("bart", "config", {"transformers_weights": "x.safetensors"}, "no x.safetensors"),
        ("bert", "config", {}, "no decoder"),
        ("gpt2", "config", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("gpt2", "config", {"is_causal": False}, "is_causal"),
        ("gpt2", "generation_config", {"do_sample": True, "typical_p": 0.5}, "typical_p"),
    ],
)
def test_what_cannot_be_honoured_is_refused(copy, family, file, changes, words):
    folder = copy(family)
    edit_json(folder / f"{file}.json", **changes)
    generate(folder).assert_refused(words)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_cut_off_file_is_named(copy, file):
    path = copy("bart") / file
    path.write_bytes(path.read_bytes()[:-100])
    generate(path.parent).assert_refused(file)


def test_a_missing_shard_is_named(copy):
    folder = copy("bart")
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    generate(folder).assert_refused("has no weights")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    generate(folder).assert_refused("lacks the shard two.safetensors")
    (folder / "two.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    generate(folder).assert_refused("two.safetensors is only a Git LFS pointer")


@pytest.mark.parametrize(
    ("family", "table", "copy_of_it", "tying"),
    [
        ("bart", "model.shared.weight", "lm_head.weight", "inputs"),
        ("bart", "model.shared.weight", "model.encoder.embed_tokens.weight", "decoder"),
        ("gpt2", "transformer.wte.weight", "lm_head.weight", "none"),
    ],
)
def test_a_tied_copy_that_differs_is_a_table_of_its_own(copy, family, table, copy_of_it, tying):
    folder = copy(family)
    tied = load_config(folder)
    edit_tensors(folder, lambda t: t | {copy_of_it: t[table]})
    assert load_config(folder) == tied
    edit_tensors(folder, lambda t: t | {copy_of_it: t[table].flip(0)})
    assert load_config(folder).tie_embeddings == tying
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("dtype", "positions"), [("float", "sinusoidal_halves"), ("half", "learned")]
)
def test_marians_stored_positions_are_used_unless_they_are_the_usual_ones(copy, dtype, positions):
    folder = copy("marian")
    table = getattr(load_reference(folder)[0].model.encoder.embed_positions.weight, dtype)()
    names = [f"model.{stack}.embed_positions.weight" for stack in ("encoder", "decoder")]
    edit_tensors(folder, lambda t: t | dict.fromkeys(names, table.detach()))
    assert load_config(folder).positions == positions
    assert_matches_transformers(folder)


def test_an_early_bert_config_needs_no_model_type(copy):
    folder = copy("bert")
    expected, table = load_config(folder), json.loads((folder / "config.json").read_text())
    del table["model_type"], table["architectures"]
    (folder / "config.json").write_text(json.dumps(table))
    assert load_config(folder) == load_config(folder / "config.json") == expected
    assert load(folder, "numpy").tokenize("A child")["src"].shape == (1, 4)
    edit_json(folder / "config.json", type_vocab_size=1)  # RoBERTa's, whose positions differ
    with pytest.raises(InputError, match="model_type"):
        load_config(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "tokenizer.json"])
def test_an_unreadable_file_is_not_called_damaged(copy, monkeypatch, file):
    folder = copy("bart")
    if file == "pytorch_model.bin":
        (folder / "model.safetensors").rename(folder / file)
    real_open = Path.open

    def refusing_open(path, *arguments, **options):  # permissions do not stop the superuser
        if path.name == file:
            raise PermissionError(13, "Permission denied")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refusing_open)
    run = generate(folder)
    run.assert_refused("cannot read", file, "Permission denied")
    assert "damaged" not in run.err


def test_code_in_a_pickle_is_not_run(copy):
    folder = copy("bart")
    (folder / "model.safetensors").unlink()

    class Touch:
        def __reduce__(self):
            return (folder / "ran").touch, ()

    torch.save({"weight": Touch()}, folder / "pytorch_model.bin")
    generate(folder).assert_refused("could run code")
    assert not (folder / "ran").exists()
