"""Models that only transformers builds, bytes as published, and several models side by side."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import run_cli
from triptych import InputError, count, count_all
from triptych.counting.foreign_parts import Foreign
from triptych.models import foreign

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "pad_token_id": 0,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 32, "num_key_value_heads": 4}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK = SMALL | LATENT | EXPERTS | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
COHERE = SMALL | {"model_type": "cohere2", "sliding_window": 5, "sliding_window_pattern": 2}
QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "torch_dtype": "float16",
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}


@pytest.fixture
def file(tmp_path):
    def write(table, name="config.json"):
        (tmp_path / name).write_text(json.dumps(table))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "table",
    [
        DEEPSEEK | {"model_type": "deepseek_v3"},
        SMALL | DELTA | {"model_type": "qwen3_next", "num_experts": 6, "num_experts_per_tok": 2},
        SMALL | {"model_type": "gpt_oss", "num_local_experts": 6},
        {"model_type": "qwen3_5", "text_config": SMALL | DELTA, "vision_config": TOWER},
        {"model_type": "t5", "num_layers": 1},
    ],
    ids=lambda table: table["model_type"],
)
def test_our_formulas_and_the_names_in_transformers_give_the_same_parts(file, table):
    ours, theirs = count(file(table)), Foreign(table)
    assert ours.to_dict()["counted_by"] == "formulas"
    assert (ours.parts, ours.idle) == (theirs.sizes, theirs.idle_parameters())
    assert ours.parameters.total == theirs.model.num_parameters()
    if "vision_config" in table:
        tower = theirs.model.model.visual.num_parameters()
        assert ours.parameters.total - ours.active_parameters == ours.parts["vision"] == tower


@pytest.mark.parametrize(
    ("table", "kinds"),
    [
        (COHERE, {"windowed", "full"}),
        (DEEPSEEK | {"model_type": "deepseek_v2"}, {"latent"}),
        (SMALL | {"model_type": "falcon_mamba"}, {"recurrent"}),
        (DEEPSEEK | {"model_type": "glm_moe_dsa"}, {"latent", "compressed"}),
        pytest.param(
            SMALL | EXPERTS | {"model_type": "deepseek_v4", "num_key_value_heads": 1},
            {"windowed", "compressed"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda x: x.get("model_type") if isinstance(x, dict) else "",
)
def test_the_state_is_what_the_cache_of_transformers_really_holds(file, table, kinds):
    length, model = 141, foreign.build(table, "bfloat16")
    with torch.no_grad():
        output = model(torch.ones(2, length, dtype=torch.long), use_cache=True)
    cache = output.get("past_key_values") or output["cache_params"]
    held = torch.utils._pytree.tree_leaves([vars(layer) for layer in cache.layers])
    result = count(file(table), batch_size=2, tgt_len=length)
    assert result.built_as == type(model).__name__
    assert result.parameters.total == model.num_parameters()
    assert set(result.state) == kinds
    expected = sum(x.nbytes for x in held if torch.is_tensor(x) and x.ndim)
    assert result.memory["bfloat16"]["kv_cache"] == expected


def test_what_is_unknown_is_said_to_be(file):
    config = file(SMALL | {"model_type": "rwkv", "quantization_config": {"quant_method": "new"}})
    printed = run_cli("count", config, "--memory=1GB", "--json").json
    unknown = printed["state"], printed["published"], printed["fits"]["weights_and_state"]
    assert unknown == (None, None, None)
    assert [note.split(",")[0] for note in printed["notes"]] == [
        "Unknown: the state",
        "Unknown: the bytes as published",
    ]
    assert printed.keys() == run_cli("count", "tiny", "--memory=1GB", "--json").json.keys()
    assert "1 GB is unknown" in run_cli("count", config, "--memory=1GB").out


@pytest.mark.parametrize(
    ("name", "counted_by"),
    [("kimi_k2", "formulas"), ("brand_new", "transformers.DeepseekV3ForCausalLM")],
)
def test_a_known_architecture_under_another_name_is_counted_as_that(file, name, counted_by):
    table = DEEPSEEK | {"architectures": ["DeepseekV3ForCausalLM"]}
    known = count(file(table | {"model_type": "deepseek_v3"}))
    result = count(file(table | {"model_type": name}))
    assert (result.parts, result.to_dict()["counted_by"]) == (known.parts, counted_by)
    assert result.notes == [f"Its model_type, {name}, is counted as deepseek_v3."]


def test_a_models_own_code_is_never_run(file, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    run_cli("count", file(code | {"model_type": "own"}).parent).assert_refused("'own'", "never run")
    result = count(file(SMALL | code | {"model_type": "llama"}).parent)
    assert (result.built_as, "auto_map" in result.notes[0]) == ("LlamaForCausalLM", True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": "wide"}, ["cannot build", "hidden_size"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "1,000,000,000"]),
        ({"quantization_config": "fp8"}, ["quantization_config"]),
        ({"max_position_embeddings": 64}, ["max_len is 64"]),
    ],
)
def test_a_bad_config_is_told_why(file, changes, words):
    run_cli("count", file(COHERE | changes), "--context=100").assert_refused(*words)


def test_without_transformers_our_families_are_still_counted(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.utils", None)
    with pytest.raises(InputError, match="pip install transformers"):
        count(file(COHERE))
    result = count(file(QWEN_7B | {"quantization_config": {"quant_method": "awq"}}))
    assert (result.parameters.total, result.published) == (7_615_616_512, None)
    assert "pip install transformers" in result.notes[0]


def test_set_changes_a_key_of_the_config_and_expect_knows_the_parts(file):
    deeper = count(file(SMALL | {"model_type": "cohere", "num_hidden_layers": 3}))
    config = file(SMALL | {"model_type": "cohere"})
    assert count(config, overrides={"num_hidden_layers": 3}).parts == deeper.parts
    run_cli("count", config, "--set", "hiden_size=8").assert_refused("did you mean 'hidden_size'")
    total = count(config).parameters.total
    for sign, words in ((-1, "embeddings left out"), (1, "the tied copy tensors counted")):
        ((found,),) = count(config, expect=total + sign * 50 * 64).explanations
        assert found.description == words


@pytest.mark.parametrize(
    ("table", "settings", "size"),
    [  # each size is the total_size in the index of the published checkpoint
        (GPT_OSS_20B, {"quant_method": "mxfp4"}, 13_761_264_768),
        (QWEN_7B, {"quant_method": "awq", "bits": 4, "group_size": 128}, 5_570_747_392),
        (QWEN_7B, {"quant_method": "gptq", "bits": 4, "group_size": 128}, 5_575_277_568),
    ],
    ids=["gpt-oss-20b", "Qwen2.5-7B-Instruct-AWQ", "Qwen2.5-7B-Instruct-GPTQ-Int4"],
)
def test_the_bytes_are_those_of_published_checkpoints(file, table, settings, size):
    plain, quantised = (count(file(table | x)) for x in ({}, {"quantization_config": settings}))
    assert (quantised.parameters, quantised.published.bytes) == (plain.parameters, size)


HUGE = {"model_type": "llama", "hidden_size": 2**16, "intermediate_size": 2**20}
MIXTRAL = SMALL | {"model_type": "mixtral", "num_local_experts": 4}
ONLY_EXPERTS = ["model.layers.0*", "model.layers.*.self_attn"]  # of layer 1: 12 of 96 by 64
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    ("settings", "bits", "scales"),
    [
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, 8, 12 * 2 * 4),
        ({"quant_method": "fp8", "scale_fmt": "ue8m0"}, 8, 12 * 4),
        ({"quant_algo": "NVFP4"}, 4, 12 * (96 * 64 // 16 + 8)),
        ({"quant_algo": "FP8"}, 8, 12 * 8),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"": {"targets": ["re:.*block_sparse_moe"], "weights": INT4}},
            },
            4,
            12 * 96 * 64 // 32 * 2,
        ),
    ],
    ids=["FP8 blocks", "powers of two", "NVFP4", "FP8", "compressed-tensors"],
)
def test_scales_are_counted_and_listed_layers_are_left(file, settings, bits, scales):
    result = count(file(MIXTRAL | {"quantization_config": settings | {"ignore": ONLY_EXPERTS}}))
    numbers = 12 * 96 * 64
    assert result.published.parts == {
        "unquantised": 2 * (result.parameters.total - numbers),
        "quantised": numbers * bits // 8,
        "scales": scales,
    }


def test_quantisation_is_seen_under_each_of_its_keys(file):
    fp8 = {"quant_method": "fp8"}
    usual = count(file(MIXTRAL | {"quantization_config": fp8})).published
    assert count(file(MIXTRAL | {"compression_config": fp8})).published == usual
    mlx = count(file(MIXTRAL | {"quantization": {"bits": 4, "group_size": 32}}))
    assert mlx.published is None
    assert "MLX" in mlx.notes[-1]


def test_any_model_has_its_own_limit_on_the_context_until_max_len_is_set(file):
    mpt = file({"model_type": "mpt", "n_layers": 1, "max_seq_len": 300})
    for overrides, longest in (({}, 300), ({"max_len": 999}, 999)):
        fits = count(mpt, memory="1TB", overrides=overrides).weights_and_state
        assert fits["float32"]["longest_context"] == longest
    with pytest.raises(InputError, match="max_len"):
        count(mpt, overrides={"max_len": "long"})


def test_in_16_bits_the_delta_rules_matrices_are_as_wide_as_in_transformers(file):
    table = SMALL | DELTA | {"model_type": "qwen3_5_text"}
    with torch.no_grad():
        output = foreign.build(table, "bfloat16")(torch.ones(1, 5, dtype=torch.long))
    layer = output.past_key_values.layers[0]
    # transformers also keeps the one token that its convolution no longer reaches.
    expected = layer.recurrent_states[0].nbytes + layer.conv_states[0][..., 1:].nbytes
    assert count(file(table)).state["recurrent"]["bfloat16"] == expected


def test_settings_beside_the_config_hold_until_the_weights_are_changed(file):
    file({"quantization": {"quant_algo": "NVFP4"}}, "hf_quant_config.json")
    folder = file(MIXTRAL).parent
    published = count(folder).published
    assert published.format == "NVFP4"
    assert count(folder, overrides={"max_len": 10**6}).published == published
    assert count(folder, overrides={"num_experts": 2}).published is None


def test_headers_are_the_truth_and_what_is_beside_the_model_is_named(file, tmp_path):
    table = DEEPSEEK | {"model_type": "glm4_moe_lite"}
    foreign.build(table).save_pretrained(tmp_path)
    file(table)  # which says bfloat16, where the files hold float32
    weights = tmp_path / "model.safetensors"
    tensors = load_file(weights) | {"model.layers.2.eh_proj.weight": torch.ones(7, 3)}
    save_file(tensors | {"stray": torch.ones(5)}, weights)
    result = count(tmp_path)
    assert (result.published.format, result.published.source) == ("float32", "headers")
    assert result.published.parts == {
        "unquantised": 4 * (result.parameters.total + 5),
        "extra prediction layers": 4 * 21,
        "buffer": 4 * 8,
    }
    assert "+5 numbers" in result.notes[-1]

    maps = [name for name in tensors if name.endswith("o_proj.weight")]
    tensors = {name: x.bfloat16() for name, x in tensors.items()}
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn) for name in maps}
    save_file(tensors | {f"{name}_scale_inv": torch.ones(1, 1) for name in maps}, weights)
    file(table | {"quantization_config": {"quant_method": "fp8"}})
    result = count(tmp_path)
    assert result.published.bytes == sum(x.nbytes for x in load_file(weights).values())
    assert result.published.parts["quantised"] == sum(tensors[name].nbytes for name in maps)
    assert (result.published.parts["scales"], "implies" in result.notes[-1]) == (8, True)


@pytest.mark.parametrize("table", [COHERE, MIXTRAL], ids=["theirs", "ours"])
def test_the_longest_context_and_largest_batch_fit_and_one_more_does_not(file, table):
    def taken(rows, tokens):
        result = count(file(table), batch_size=rows, tgt_len=tokens)
        return result.published.bytes + result.memory["bfloat16"]["kv_cache"]

    budget = 900_000
    most = count(file(table), batch_size=2, tgt_len=50, memory=budget).weights_and_state
    rows, tokens = most["published"]["largest_batch"], most["published"]["longest_context"]
    assert taken(rows, 50) <= budget < taken(rows + 1, 50)
    assert taken(2, tokens) <= budget < taken(2, tokens + 1)
    ample = count(file(table), memory="1TB").weights_and_state["published"]
    assert ample["longest_context"] == table["max_position_embeddings"]


@pytest.mark.slow
def test_several_models_make_one_table_and_one_plot(file, tmp_path):
    models = [file(COHERE, "[b]$a$.json"), file(HUGE, "_b.json")]
    plot = tmp_path / "memory.svg"
    run = run_cli("count", *models, file({"model_type": "own"}), "--memory=1MB", "--plot", plot)
    run.assert_refused("config.json", "'own'")
    result = count_all(models, memory="1MB")
    assert result.to_dict()["models"] == [count(x, memory="1MB").to_dict() for x in models]
    assert all(f"{x.parameters.total:,}" in run.out for x in result.counts)
    assert max(map(len, run.out.splitlines())) <= 80
    assert all(name in text for name in ("[b]$a$", "_b") for text in (run.out, plot.read_text()))
    at_the_limit = count(models[0], tgt_len=4096).memory["bfloat16"]
    _, heights = result.plot().axes[0].lines[0].get_data()
    assert heights[-1] == (at_the_limit["weights"] + at_the_limit["kv_cache"]) / 1e9
    run_cli("count", "tiny", "--plot", tmp_path / "a.txt").assert_refused(".svg")
