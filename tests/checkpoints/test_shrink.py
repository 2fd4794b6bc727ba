"""Small checkpoints with a large model's settings."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from tests.support import run_cli
from triptych import InputError, load, shrink
from triptych.models import foreign
from triptych.verify.agreement import step_error

IDS = torch.randint(3, 200, (1, 56), generator=torch.Generator().manual_seed(0))
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0}
DEEPSEEK = {"model_type": "deepseek_v3", "rope_scaling": YARN, "max_position_embeddings": 163840}
LONG = {"type": "longrope", "short_factor": [1.1] * 48, "long_factor": list(range(1, 49))}
FP8 = {"quant_method": "fp8"}
slow = pytest.mark.slow


def shrunk(tmp_path, **table):
    (tmp_path / "config.json").write_text(json.dumps(table))
    shrink(tmp_path / "config.json", tmp_path / "out")
    return tmp_path / "out", json.loads((tmp_path / "out/config.json").read_text())


def logits(model):
    with torch.no_grad():
        return model(IDS, use_cache=False).logits.numpy()


def test_settings_and_their_spelling_stay_and_sizes_differ(tmp_path):
    folder, table = shrunk(tmp_path, **DEEPSEEK, quantization_config=FP8)
    assert table["rope_scaling"] == YARN | {"original_max_position_embeddings": 512}
    assert table["max_position_embeddings"] == 512 * 40
    assert table.keys().isdisjoint({"quantization_config", "first_k_dense_replace", "n_group"})
    sizes = [x for key, x in table.items() if key.endswith(("_size", "_rank", "_dim", "_experts"))]
    assert len(set(sizes)) == len(sizes) >= 10

    tensors = load_file(folder / "model.safetensors")
    assert {"model.layers.2.mlp.up_proj.weight", "model.layers.3.mlp.experts.23.up_proj.weight"} < {
        *tensors
    }
    assert all(x.std() > 0.01 for x in tensors.values())
    ours = load(folder, "numpy").model(tgt=IDS.numpy())
    theirs = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert step_error("output", ours, theirs, None, IDS.numpy() < 0) < 1e-5


@pytest.mark.parametrize(
    ("table", "changes"),
    [
        (
            {"model_type": "gemma2"},
            {"attn_logit_softcapping": None, "final_logit_softcapping": None, "rms_norm_eps": 1e-5}
            | {"sliding_window": 15, "query_pre_attn_scalar": 224, "rope_theta": 2e4}
            | {"hidden_activation": "silu"},
        ),
        pytest.param(
            DEEPSEEK,
            {"topk_group": 8, "n_group": 4, "norm_topk_prob": False, "routed_scaling_factor": 2.0}
            | {"rope_interleave": False, "rope_scaling": None, "num_experts_per_tok": 4},
            marks=slow,
        ),
        pytest.param({"model_type": "gpt_oss"}, {"swiglu_limit": 99.0}, marks=slow),
        pytest.param(
            {"model_type": "phi3", "rope_scaling": LONG, "max_position_embeddings": 131072},
            {"original_max_position_embeddings": 64, "max_position_embeddings": 99},
            marks=slow,
        ),
        pytest.param(
            {"model_type": "llama4_text"},
            {"attention_chunk_size": 99, "attn_temperature_tuning": False, "attn_scale": 0.2}
            | {"no_rope_layer_interval": 5},
            marks=slow,
        ),
    ],
    ids=lambda x: x.get("model_type", ""),
)
def test_each_setting_still_changes_the_output(tmp_path, table, changes):
    folder, small = shrunk(tmp_path, **table)
    expected = logits(foreign.load(folder))
    for key, value in changes.items():
        (folder / "config.json").write_text(json.dumps(small | {key: value}))
        assert np.abs(logits(foreign.load(folder)) - expected).max() > 1e-3, key


@pytest.mark.parametrize("base", [1e7, pytest.param(1e4, marks=slow)])
def test_both_ends_of_yarns_ramp_still_change_the_output(tmp_path, base):
    folder, small = shrunk(tmp_path, model_type="qwen3", rope_scaling=YARN, rope_theta=base)
    expected = logits(foreign.load(folder))
    for change in ({"beta_fast": 16.0}, {"beta_fast": 64.0}, {"beta_slow": 2.0}):
        changed = small | {"rope_scaling": small["rope_scaling"] | change}
        (folder / "config.json").write_text(json.dumps(changed))
        assert np.abs(logits(foreign.load(folder)) - expected).max() > 1e-3, change


@slow
def test_quantisation_is_left_out_wherever_it_is_named(tmp_path):
    text = {"quantization_config": FP8}
    folder, _ = shrunk(tmp_path, model_type="qwen3_5", text_config=text, quantization={"bits": 4})
    assert "quant" not in (folder / "config.json").read_text()
    assert load(folder, "numpy").config.delta_taps == 4


@slow
@pytest.mark.parametrize(
    "model_type",
    ["qwen3_5_moe", "gemma3", "gemma4_text", "nemotron_h", "kimi_linear", "jamba", "t5", "vit"],
)
def test_every_kind_of_layer_is_kept_in_a_small_folder(tmp_path, model_type):
    def kinds(config):
        return {type(x).__name__ for x in foreign.build_empty(config).modules()}

    table = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    folder, small = shrunk(tmp_path, **table)
    assert kinds(small) == kinds(table)
    assert sum(path.stat().st_size for path in folder.iterdir()) < 10_000_000


def test_the_command_replaces_nothing_but_its_own_folder(tmp_path):
    out, weights = tmp_path / "out", tmp_path / "out/model.safetensors"
    answer = run_cli("shrink", "modern", out, "--json")
    assert (answer.status, answer.json["model_type"], answer.err) == (0, "llama", "")
    first = weights.read_bytes()
    assert run_cli("shrink", "modern", out).status == 2
    shrink("modern", out, overwrite=True)
    assert weights.read_bytes() == first

    (out / "shrink.json").unlink()  # now it is anyone's checkpoint
    with pytest.raises(InputError, match="did not write"):
        shrink(out, out, seed=1, overwrite=True)
    assert weights.read_bytes() == first


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"model_type": "unheard_of"}, "does not know model_type 'unheard_of'"),
        ({"model_type": "llama", "hidden_size": "wide"}, "cannot shrink .*hidden_size"),
    ],
)
def test_a_model_that_cannot_be_shrunk_is_refused_unwritten(tmp_path, table, words):
    with pytest.raises(InputError, match=words):
        shrunk(tmp_path, **table)
    assert not (tmp_path / "out").exists()
