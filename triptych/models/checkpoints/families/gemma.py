"""Gemma: Llama with norms on both sides of a sublayer, stored as w - 1, and windows in some layers.

Gemma 2 has soft caps. Gemma 3 has QK-norm, and other rotary positions where there is a window.
"""

from dataclasses import replace
from typing import Any, ClassVar

from triptych.models.checkpoints.families.llama import (
    Llama,
    bias_key,
    whole_head_rotary,
    window_fields,
    window_keys,
)
from triptych.models.checkpoints.family import Table, activation, activation_name, unsupported
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.rotary import rope_scaling
from triptych_specs.config import TransformerConfig


class Gemma2(Llama):
    architecture = "Gemma2ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Llama.defaults | {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    fixed: ClassVar[dict[str, Any]] = Llama.fixed | {"use_bidirectional_attention": False}
    names: ClassVar[dict[str, str]] = {
        r"self_attention_output_norm": "post_attention_layernorm",
        r"feed_forward_output_norm": "post_feedforward_layernorm",
        **Llama.names,
        r"feed_forward_norm": "pre_feedforward_layernorm",
    }

    def read_activation(self, table: Table) -> dict[str, Any]:
        return {"activation": activation(table["hidden_activation"])}

    def read_differences(self, table: Table) -> dict[str, Any]:
        cap = {"attention_cap": table["attn_logit_softcapping"]}
        return _common(table) | cap | window_fields(table, table["sliding_window"], "wf")

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        cap = {"attn_logit_softcapping": config.attention_cap}
        # Only the eager attention applies a soft cap.
        return (
            _common_keys(config)
            | cap
            | ({"attn_implementation": "eager"} if config.attention_cap else {})
        )

    def locate(self, name: str) -> Location:
        return replace(super().locate(name), offset=1 if name.endswith("norm.weight") else 0)


class Gemma3(Gemma2):
    architecture = "Gemma3ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }

    def read_positions(self, table: Table) -> dict[str, Any]:
        by_type, max_len = table.get("rope_parameters") or {}, table["max_position_embeddings"]
        if not by_type.keys() <= {"full_attention", "sliding_attention"}:
            raise unsupported("rope_parameters", by_type)
        full = {"rope_theta": table["rope_theta"], "rope_type": "default"}
        full |= (by_type.get("full_attention") or {}) | (table.get("rope_scaling") or {})
        local = {"rope_theta": table["rope_local_base_freq"]}
        local |= by_type.get("sliding_attention") or {}
        # Inside the layer types, transformers takes no notice of YaRN's `truncate`.
        fields = whole_head_rotary(full | {"truncate": True}, max_len) | {"max_len": max_len}
        windowed = whole_head_rotary(local | {"truncate": True}, max_len) | {"max_len": max_len}
        if windowed == fields:
            return fields
        if windowed["rotary_scaling"] != "none":
            raise unsupported("rope_parameters.sliding_attention", local)
        return fields | {"window_rotary_base": local["rope_theta"]}

    def read_differences(self, table: Table) -> dict[str, Any]:
        # transformers reads attn_logit_softcapping for this family, but never applies it.
        pattern = "w" * min(table["sliding_window_pattern"] - 1, 1023) + "f"
        windows = window_fields(table, int(table["sliding_window"]), pattern)
        return _common(table) | windows | {"qk_norm": True}

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        local = config.window_rotary_base
        keys = _common_keys(config) | {"rope_local_base_freq": local or config.rotary_base}
        if local is None and (scaling := rope_scaling(config)):
            keys["rope_parameters"] = {"full_attention": scaling, "sliding_attention": scaling}
        return keys


class Gemma3WithImages(Gemma3):
    """The language model alone, of a checkpoint that can also see."""

    architecture = ""
    prefix = r"(model\.)?language_model\.(model\.)?"

    def __init__(self, table: Table) -> None:
        text = table.get("text_config") or {}
        if not isinstance(text, dict):
            raise unsupported("text_config", text)
        # transformers builds the language model from `text_config` alone, whatever is beside it.
        inner = {*self.defaults, "rope_parameters", "rope_scaling", "layer_types"}
        inner.remove("tie_word_embeddings")
        outer = {key: value for key, value in table.items() if key not in inner}
        # The head belongs to the outer model, which has no soft cap.
        super().__init__({**text, **outer, "final_logit_softcapping": None})


def _common(table: Table) -> dict[str, Any]:
    return {
        "scale_embeddings": True,
        "sandwich_norm": True,
        "attention_bias": table["attention_bias"],
        "attention_scale": table["query_pre_attn_scalar"] ** -0.5,
        "logit_cap": table["final_logit_softcapping"],
    }


def _common_keys(config: TransformerConfig) -> dict[str, Any]:
    scale = config.attention_scale
    return (
        bias_key(config)
        | window_keys(config)
        | {
            "sliding_window": config.window or config.max_len,  # needed even if no layer has one
            "hidden_activation": activation_name(config),
            "query_pre_attn_scalar": max(round(scale**-2), 1) if scale else config.d_head,
            "final_logit_softcapping": config.logit_cap,
        }
    )
