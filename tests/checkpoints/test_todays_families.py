"""Today's families against transformers, the only witness to a mistake that all three share."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, T5EncoderModel

from tests.tiny_checkpoints import edit_json, edit_tensors, language_model
from tests.tiny_families import CASES, CONTEXT, VOCABULARY, save_case, save_config
from triptych import InputError, count, export, load, load_config
from triptych.models.checkpoints.families import family_of
from triptych.models.running.backends import get_backend
from triptych.models.running.batches import pad_rows
from triptych.models.sources import resolve
from triptych.verify.agreement import step_error

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(3, VOCABULARY, length).tolist() for length in (2 * CONTEXT + 5, 9, 2)]

# Each family once, and each scaling. The rest are slow only in their number.
QUICK = {
    "numpy": (
        *("llama-llama3", "llama-yarn", "mixtral", "qwen2-windows", "qwen3-moe", "gemma2"),
        *("gemma3", "gpt-neox", "t5", "t5-v1.1", "roberta", "distilbert"),
        *("deepseek", "glm", "minimax", "gpt-oss", "qwen3-next", "qwen3.5", "olmo3", "smollm3"),
        *("phi3-long", "granite4"),
    ),
    "torch": ("gemma3", "t5-v1.1"),
    "flax": (),
}
RUNS = [
    pytest.param(case, impl, marks=[] if case in QUICK[impl] else [pytest.mark.slow])
    for case in CASES
    for impl in ("numpy", "torch", "flax")
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's folder, and transformers' model."""
    root = tmp_path_factory.mktemp("families")
    return cache(lambda case: (root / case, save_case(case, root / case)))


def arguments_and_output(config, reference, left):
    """A padded batch in our words, and what transformers makes of it."""
    ids, padding = pad_rows(ROWS, config.pad_id(config.stacks[0]), left=left)
    theirs = {"input_ids": ids, "attention_mask": (~padding).astype(int)}
    if not config.has_encoder:
        positions = np.maximum(np.cumsum(~padding, axis=1) - 1, 0)
        ours = {"tgt": ids, "tgt_padding": padding, "tgt_positions": positions}
        theirs["position_ids"] = positions
    elif config.has_decoder:
        ours = {"src": ids, "tgt": np.resize(ROWS[0], (len(ROWS), CONTEXT + 3))}
        theirs["decoder_input_ids"], padding = ours["tgt"], np.zeros_like(ours["tgt"], bool)
    else:
        ours, reference = {"src": ids}, reference.base_model
    with torch.no_grad():
        return ours, padding, reference(**{k: torch.tensor(x) for k, x in theirs.items()})[0]


def in_float64(folder):
    kind = language_model(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float64, experts_implementation="eager")


@pytest.mark.parametrize(("case", "impl"), RUNS)
def test_outputs_and_greedy_tokens_match(saved, case, impl):
    (folder, reference), backend = saved(case), get_backend(impl)
    readable, tuned = load(folder, impl, optimize=False), load(folder, impl)
    assert tuned.config == load_config(folder / "config.json")
    for left in (False, True):
        arguments, padding, expected = arguments_and_output(tuned.config, reference, left)
        limit = 1e-5
        if "d" in tuned.config.mixer_pattern:  # where transformers' own rounding may be larger
            exact = arguments_and_output(tuned.config, in_float64(folder), left)[2].numpy()
            limit = max(limit, 4 * step_error("output", expected.numpy(), exact, padding, padding))
        for loaded in (readable, tuned):
            output = backend.numpy(loaded.model(**backend.arrays(arguments)))
            assert step_error("output", output, expected.numpy(), padding, padding) < limit
    if tuned.config.has_decoder:
        # Without the ban, a random model would repeat one token.
        settings = {"max_new_tokens": 10, "no_repeat_ngram_size": 1}
        expected = []
        for row in map(torch.tensor, ROWS):
            mask = torch.ones(1, len(row), dtype=torch.long)
            tokens = reference.generate(row[None], attention_mask=mask, **settings)[0].tolist()
            expected.append(tokens[1 if tuned.config.has_encoder else len(row) :])
        assert tuned.generate_tokens(ROWS, **settings) == expected


@pytest.mark.parametrize("case", CASES)
def test_both_spellings_give_one_config(tmp_path, case):
    theirs = save_config(case, tmp_path / "published")
    theirs.save_pretrained(tmp_path / "resaved")
    published, resaved = (load_config(tmp_path / name) for name in ("published", "resaved"))
    assert (published.d_head, published.kv_heads) == (resaved.d_head, resaved.kv_heads)
    implied = {"head_size": resaved.head_size, "num_kv_heads": resaved.num_kv_heads}
    assert published.replace(**implied) == resaved


@pytest.mark.parametrize("case", QUICK["numpy"])
def test_the_count_is_transformers(saved, case):
    folder, reference = saved(case)
    counted = reference if load_config(folder).has_decoder else reference.base_model
    assert count(folder).parameters.total == counted.num_parameters()


def test_t5s_encoder_may_be_saved_alone(saved, tmp_path):
    reference = T5EncoderModel.from_pretrained(saved("t5")[0]).eval()
    reference.save_pretrained(tmp_path)
    loaded = load(tmp_path, "numpy")
    arguments, padding, expected = arguments_and_output(loaded.config, reference, left=False)
    assert step_error("output", loaded.model(**arguments), expected.numpy(), padding, None) < 1e-5


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "minimax", "qwen3.5-moe-with-images"])
def test_stacked_experts_are_the_same_weights(saved, tmp_path, case):
    save_case(case, tmp_path / case, save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / case / "model.safetensors"))
    stacked, separate = (resolve(x).weights() for x in (tmp_path / case, saved(case)[0]))
    assert all(np.array_equal(stacked[name], separate[name]) for name in separate)


def test_a_packed_weight_keeps_none_of_its_neighbours(saved):
    weights = resolve(saved("gpt-neox")[0]).weights()
    weight = weights["decoder.layers.0.self_attention.key.weight"]
    owner = weight if weight.base is None else weight.base
    assert owner.nbytes == weight.nbytes


def test_the_vision_model_is_said_to_be_left_out(saved, caplog):
    load(saved("qwen3.5-with-images")[0], "numpy")
    assert "leaves out the vision model" in caplog.text


def test_layers_that_predict_further_tokens_are_carried_and_not_run(saved, tmp_path):
    folder, name = (
        shutil.copytree(saved("deepseek")[0], tmp_path / "in"),
        "model.layers.3.enorm.weight",
    )
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(24)})
    export(folder, tmp_path / "out")
    assert name in load_file(tmp_path / "out/model.safetensors")
    edit_json(folder / "config.json", num_nextn_predict_layers=0, num_mtp_layers=0)
    with pytest.raises(InputError, match="no place for the stored"):
        load(folder, "numpy")


def test_settings_beside_gemmas_text_config_do_not_change_its_language_model():
    text = {"hidden_size": 24, "sliding_window": 5}
    beside = {"hidden_size": 48, "rms_norm_eps": 0.1, "rope_scaling": {"type": "yarn", "factor": 2}}
    config = family_of({"model_type": "gemma3", "text_config": text, **beside}).config
    assert (config.d_model, config.layer_norm_eps, config.rotary_scaling) == (24, 1e-6, "none")
