"""Today's models from config.json alone, against transformers on the meta device."""

import json

import pytest
import torch
import transformers

from triptych import count

SEVEN_B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "vocab_size": 32000,
}
LLAMA = SEVEN_B | {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192}
MISTRAL = SEVEN_B | {"model_type": "mistral", "sliding_window": 4096}
MIXTRAL = SEVEN_B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
T5 = {"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}


@pytest.fixture
def folder(tmp_path):
    def write(table):
        (tmp_path / "config.json").write_text(json.dumps(table))
        return tmp_path

    return write


def on_the_meta_device(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    with torch.device("meta"):
        return getattr(transformers, f"AutoModelFor{kind}").from_config(config)


@pytest.mark.parametrize(
    ("table", "total"),
    [
        (LLAMA, 8_030_261_248),
        (MISTRAL, 7_241_732_096),
        (MIXTRAL, 46_702_792_704),
        (T5, 222_903_552),
    ],
    ids=["Llama 3 8B", "Mistral 7B", "Mixtral 8x7B", "T5-base"],
)
def test_published_totals(folder, table, total):
    model = folder(table)
    assert count(model).parameters.total == on_the_meta_device(model).num_parameters() == total


@pytest.mark.parametrize(
    "table",
    [
        {"model_type": "gpt_neox"},
        {"model_type": "qwen2"},
        {"model_type": "qwen3", "head_dim": 64, "num_key_value_heads": 4},
        {"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        {"model_type": "gemma2"},
        {"model_type": "gemma3_text"},
    ],
    ids=lambda table: table["model_type"],
)
def test_the_other_families(folder, table):
    model = folder(table)
    assert count(model).parameters.total == on_the_meta_device(model).num_parameters()


def test_a_token_of_mixtral_goes_through_two_experts_of_eight(folder):
    model = folder(MIXTRAL)
    parameters = on_the_meta_device(model).named_parameters()
    active = sum(x.numel() // (4 if ".experts." in name else 1) for name, x in parameters)
    result = count(model, expect=active)
    assert result.active_parameters == active == 12_879_925_248
    assert [len(each) for each in result.explanations] == [1]
    assert "12,879,925,248 active" in " ".join(str(result).split())


def test_the_cache_holds_each_key_head_once_and_no_more_than_a_window(folder):
    def cache(table, length):
        return count(folder(table), tgt_len=length).memory["bfloat16"]["kv_cache"]

    assert cache(LLAMA, 8192) == 1_073_741_824
    assert cache(MISTRAL, 8192) == cache(MISTRAL, 4096) == 2 * cache(MISTRAL, 2048) == 2**29


def test_a_window_bounds_the_work_of_a_decoding_step(folder):
    short, long = (count(folder(MISTRAL), tgt_len=length).flops for length in (4096, 16384))
    assert long["decoding_step"] == short["decoding_step"]
    assert short["beyond_windows"] == 0
    assert long["beyond_windows"] == long["forward_attention"] * 3 // 4


@pytest.mark.parametrize("table", [LLAMA, MIXTRAL, T5], ids=lambda table: table["model_type"])
def test_no_name_or_shape_is_broken_at_80_columns(folder, table):
    result = count(folder(table), batch_size=64, tgt_len=512 if table is T5 else 8192)
    words = str(result).split()
    for step in result.shapes:
        assert str(list(step.output)).replace(" ", "") in words
    assert {"self_attention_norm", "activation" if table is T5 else "weights"} <= set(words)
