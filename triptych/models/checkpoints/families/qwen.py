"""Qwen2 is Llama with biases on Q, K and V. Qwen3 has QK-norm instead, and may have experts."""

from typing import Any, ClassVar

from triptych.models.checkpoints.equivalence import spelled_out
from triptych.models.checkpoints.families.llama import (
    Llama,
    bias_key,
    shortest_repeat,
    window_fields,
    window_keys,
)
from triptych.models.checkpoints.family import Table
from triptych_specs.config import TransformerConfig

_DEEPEST = 2000  # beyond the longest pattern that the config takes, so that it still refuses


class Qwen2(Llama):
    architecture = "Qwen2ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Llama.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def read_differences(self, table: Table) -> dict[str, Any]:
        return _later_windows(table) | {"attention_bias": True, "attention_output_bias": False}

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        return {"use_sliding_window": config.window is not None} | window_keys(config)


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}

    def read_differences(self, table: Table) -> dict[str, Any]:
        return _later_windows(table) | {"attention_bias": table["attention_bias"], "qk_norm": True}

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().write_differences(config) | bias_key(config)


class Qwen3Moe(Qwen2):
    architecture = "Qwen3MoeForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    def read_differences(self, table: Table) -> dict[str, Any]:
        dense, step = table["mlp_only_layers"] or [], table["decoder_sparse_step"]
        letters = ["d" if i in dense or (i + 1) % step else "e" for i in _layers(table)]
        return {
            "attention_bias": table["attention_bias"],
            "qk_norm": True,
            "window": _window(table),
            "num_experts": table["num_experts"],
            "experts_per_token": table["num_experts_per_tok"],
            "d_expert": table["moe_intermediate_size"],
            "renormalize_experts": table["norm_topk_prob"],
            "expert_pattern": shortest_repeat("".join(letters)),
        }

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        fields = spelled_out(config)
        return bias_key(config) | {
            "use_sliding_window": config.window is not None,
            "sliding_window": config.window,
            "num_experts": config.num_experts or config.experts_per_token,
            "num_experts_per_tok": config.experts_per_token,
            "moe_intermediate_size": fields["d_expert"],
            "norm_topk_prob": config.renormalize_experts,
            "mlp_only_layers": [i for i, x in enumerate(fields["expert_pattern"]) if x == "d"],
        }


def _later_windows(table: Table) -> dict[str, Any]:
    """Despite its name, `max_window_layers` counts the first layers, which have no window."""
    letters = ["f" if index < table["max_window_layers"] else "w" for index in _layers(table)]
    return window_fields(table, _window(table), shortest_repeat("".join(letters)))


def _window(table: Table) -> int | None:
    return table["sliding_window"] if table["use_sliding_window"] else None


def _layers(table: Table) -> range:
    return range(min(table["num_hidden_layers"], _DEEPEST))
