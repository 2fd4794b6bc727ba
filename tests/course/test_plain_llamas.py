"""The three plain Llamas in examples/ are equal to the reference, and need nothing of ours."""

import ast
import json
import runpy
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import triptych
from tests.support import ROOT
from triptych.verify.agreement import TOLERANCES, relative_error
from triptych.verify.user_models.arrays import from_numpy, to_numpy

FILES = {x: ROOT / "examples" / f"llama_{x}.py" for x in ("torch", "flax", "numpy")}
SIZES = {"tgt_vocab_size": 53, "d_model": 24, "d_ff": 40, "num_decoder_layers": 2}
IDS = np.random.default_rng(0).integers(53, size=(2, 70))  # more than Flax's first slots


@pytest.fixture(scope="module", params=FILES)
def plain(request):
    return runpy.run_path(str(FILES[request.param])) | {"impl": request.param}


def export(folder, **fields):
    config = triptych.load_config("modern", **SIZES, **fields)
    triptych.export(triptych.load(config, "numpy", optimize=False), folder)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    fields = {"head_size": 8, "rotary_base": 500.0, "layer_norm_eps": 1e-3}
    return export(tmp_path_factory.mktemp("llama") / "tiny", **fields)


def edited(folder, copy, **changes):
    config = json.loads((shutil.copytree(folder, copy) / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | changes))
    return copy


def assert_equal_to_reference(plain, folder, ids, ends):
    """The ids are fed through the cache, in chunks that end at `ends`."""
    reference = triptych.load(folder, "numpy", dtype="float64", optimize=False)
    model, cache, logits = plain["load"](folder), None, []
    for chunk in np.split(ids, ends, axis=1):
        new, cache = model(from_numpy(chunk, plain["impl"].replace("flax", "jax")), cache)
        logits.append(to_numpy(new))
    assert logits[0].dtype == np.float32
    error = relative_error(np.concatenate(logits, axis=1), reference.model(tgt=ids))
    assert error < TOLERANCES["float32"].output
    return model, reference


def test_chunks_through_the_cache_give_the_references_logits(plain, tiny):
    assert_equal_to_reference(plain, tiny, IDS, [35])


@pytest.mark.slow
def test_it_generates_the_references_tokens_until_it_is_to_stop(plain, tiny):
    model, reference = assert_equal_to_reference(plain, tiny, IDS[:1, :6], [5])
    prompt = IDS[0, :5].tolist()
    (expected,) = reference.generate_tokens([prompt], max_new_tokens=70)
    assert plain["generate"](model, prompt, 70) == expected
    stopped = plain["generate"](model, prompt, 70, stop=[expected[9]])
    assert stopped == expected[: expected.index(expected[9]) + 1]


@pytest.mark.slow
def test_it_reads_untied_sharded_bfloat16_weights_and_fills_in_defaults(plain, tmp_path):
    whole = export(tmp_path / "whole", tie_embeddings="none", num_kv_heads=6)
    rope = {"rope_type": "default", "rope_theta": 70.0}
    nulls = {"head_dim": None, "num_key_value_heads": None}
    folder = edited(whole, tmp_path / "shards", rope_parameters=rope, **nulls)
    weights = load_file(whole / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        shard = {k: x.to(torch.bfloat16) for k, x in weights.items() if places[k] == file}
        save_file(shard, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_equal_to_reference(plain, folder, IDS[:, :8], [])


@pytest.mark.pretrained
def test_it_is_smollm2(plain):
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    text = "A port is right when it gives the same numbers as the original."
    ids = plain["Tokenizer"].from_file(f"{folder}/tokenizer.json").encode(text).ids
    assert_equal_to_reference(plain, folder, np.array([ids]), [9, 10])


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "mistral"},
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
        {"partial_rotary_factor": 0.5},
        {"quantization_config": {"bits": 4}},
    ],
    ids=str,
)
def test_a_setting_that_it_does_not_implement_is_refused(plain, tiny, change, tmp_path):
    with pytest.raises(ValueError, match="does not implement"):
        plain["load"](edited(tiny, tmp_path / "edited", **change))


def test_the_three_read_across_and_import_nothing_of_ours():
    outlines = set()
    for file in FILES.values():
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imports = [ast.unparse(x) for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)]
        assert not [line for line in imports if "triptych" in line or "impl_" in line]
        names = [x.name for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef)]
        names = [x.replace("forward", "__call__") for x in names if x not in ("linear", "rms_norm")]
        outlines.add(tuple(names))
    assert len(outlines) == 1
