"""Mistral is Llama with a sliding window, and Mixtral is Mistral with experts."""

from dataclasses import replace
from typing import Any, ClassVar

from triptych.models.checkpoints.families.llama import Llama, window_fields, window_keys
from triptych.models.checkpoints.family import Table, rename
from triptych.models.checkpoints.location import Location
from triptych_specs.config import TransformerConfig

_PUBLISHED_EXPERTS = {
    r"\.mlp\.": ".block_sparse_moe.",
    r"\.gate_proj\.": ".w1.",
    r"\.down_proj\.": ".w2.",
    r"\.up_proj\.": ".w3.",
}


class Mistral(Llama):
    architecture = "MistralForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Llama.defaults | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def read_differences(self, table: Table) -> dict[str, Any]:
        return window_fields(table, table["sliding_window"])

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        if config.window is None or "f" not in config.window_pattern:
            return {"sliding_window": config.window}
        names = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
        return names | window_keys(config)


class Mixtral(Mistral):
    architecture = "MixtralForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}

    def read_differences(self, table: Table) -> dict[str, Any]:
        return {
            "window": table["sliding_window"],
            "num_experts": table["num_local_experts"],
            "experts_per_token": table["num_experts_per_tok"],
        }

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        return {
            "sliding_window": config.window,
            "num_local_experts": config.num_experts or config.experts_per_token,
            "num_experts_per_tok": config.experts_per_token,
            "intermediate_size": config.d_expert or config.d_ff,
        }

    def locate(self, name: str) -> Location:
        location = super().locate(name)
        if ".feed_forward." not in name:
            return location
        published = rename(location.names[0], _PUBLISHED_EXPERTS)
        return replace(location, names=(published, *location.names))
