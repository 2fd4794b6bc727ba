"""Llama: a pre-norm decoder with RMSNorm, rotary positions, grouped queries and SwiGLU.

Mistral, Qwen and Gemma are stored under the same names, and say only how they differ.
"""

import re
from dataclasses import replace
from typing import Any, ClassVar

from triptych.models.checkpoints.equivalence import spelled_out
from triptych.models.checkpoints.family import (
    Family,
    Table,
    activation,
    activation_name,
    unsupported,
)
from triptych.models.checkpoints.location import Location, Part
from triptych.models.checkpoints.rotary import rope_parameters, rope_scaling, rotary_fields
from triptych_specs.config import TransformerConfig

_LAYER_TYPES = {"sliding_attention": "w", "full_attention": "f", "attention": "f"}
_STACKED_EXPERTS = {
    "gate": ("gate_up_proj", Part(0, 2)),
    "hidden": ("gate_up_proj", Part(1, 2)),
    "output": ("down_proj", Part()),
}


class Llama(Family):
    architecture = "LlamaForCausalLM"
    fields: ClassVar[dict[str, str]] = {
        "tgt_vocab_size": "vocab_size",
        "d_model": "hidden_size",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "d_ff": "intermediate_size",
        "num_decoder_layers": "num_hidden_layers",
        "layer_norm_eps": "rms_norm_eps",
    }
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
    }
    fixed: ClassVar[dict[str, Any]] = {"is_causal": True, "is_encoder_decoder": False}
    prefix = r"model\."
    names: ClassVar[dict[str, str]] = {
        r"^decoder\.": "",
        r"embedding\.tokens": "embed_tokens",
        r"^output": "lm_head",
        r"self_attention_norm": "input_layernorm",
        r"feed_forward_norm": "post_attention_layernorm",
        r"self_attention\.(q|k)(uery|ey)_norm": r"self_attn.\1_norm",
        r"self_attention\.(q|k|v|o)(uery|ey|alue|utput)": r"self_attn.\1_proj",
        r"feed_forward\.": "mlp.",
        r"\.gate\.": ".gate_proj.",
        r"\.hidden\.": ".up_proj.",
        r"\.output\.": ".down_proj.",
        r"\.router\.": ".gate.",
    }

    def read_config(self, table: Table) -> TransformerConfig:
        fields = {
            **self.copied(table),
            "tgt_pad_id": None,  # every id is a token
            "num_encoder_layers": 0,
            "dropout": 0.0,
            "norm": "rms",
            "norm_first": True,
            "final_norm": True,
            "gated_feed_forward": True,
            "scale_embeddings": False,
            **dict.fromkeys(["attention_bias", "feed_forward_bias", "output_bias"], False),
            "tie_embeddings": "decoder" if table["tie_word_embeddings"] else "none",
        }
        fields |= self.read_activation(table) | self.read_positions(table)
        return TransformerConfig(**fields | self.read_differences(table))

    def read_activation(self, table: Table) -> dict[str, Any]:
        return {"activation": activation(table["hidden_act"])}

    def read_positions(self, table: Table) -> dict[str, Any]:
        fraction = table.get("partial_rotary_factor")
        parameters = rope_parameters(
            table, rope_theta=table["rope_theta"], partial_rotary_factor=fraction
        )
        return whole_head_rotary(parameters, table["max_position_embeddings"])

    def read_differences(self, table: Table) -> dict[str, Any]:
        """The fields in which the families that share these names differ."""
        return {"attention_bias": table["attention_bias"], "feed_forward_bias": table["mlp_bias"]}

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().write_config(config) | {
            "hidden_act": activation_name(config),
            "max_position_embeddings": config.max_len,
            "rope_theta": config.rotary_base,
            "rope_scaling": rope_scaling(config),
            "tie_word_embeddings": config.ties_output,
            **cls.write_differences(config),
        }

    @classmethod
    def write_differences(cls, config: TransformerConfig) -> dict[str, Any]:
        return bias_key(config) | {"mlp_bias": config.feed_forward_bias}

    def locate(self, name: str) -> Location:
        location = super().locate(name)
        expert = re.fullmatch(r"decoder\.(.*)\.feed_forward\.experts\.(\d+)\.(\w+)\.weight", name)
        if expert is None:
            return location
        # As published, each expert has its own tensors. transformers can also save them stacked.
        stored, packed = _STACKED_EXPERTS[expert[3]]
        stacked = Location(
            (f"{expert[1]}.mlp.experts.{stored}",),
            transposed=True,
            packed=packed,
            stacked=Part(int(expert[2]), self.config.num_experts),
        )
        return replace(location, otherwise=stacked)


def whole_head_rotary(parameters: Table, max_len: int) -> dict[str, Any]:
    """transformers turns these families' whole heads, whatever fraction the config asks for."""
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor", parameters["partial_rotary_factor"])
    return rotary_fields(parameters, max_len)


def window_fields(table: Table, window: int | None, pattern: str = "w") -> dict[str, Any]:
    """A window in the layers that `layer_types` names or, without that, in a family's `pattern`."""
    types, depth = table.get("layer_types"), table["num_hidden_layers"]
    if types is not None:
        if len(types) != depth or not set(types) <= _LAYER_TYPES.keys():
            raise unsupported("layer_types", types)
        pattern = shortest_repeat("".join(_LAYER_TYPES[kind] for kind in types))
    if window is None or "w" not in pattern[:depth]:
        return {}
    return {"window": window, "window_pattern": pattern}


def window_keys(config: TransformerConfig) -> dict[str, Any]:
    """The inverse of `window_fields`."""
    letters = spelled_out(config)["window_pattern"]
    types = ["sliding_attention" if letter == "w" else "full_attention" for letter in letters]
    return {"sliding_window": config.window, "layer_types": types}


def bias_key(config: TransformerConfig) -> dict[str, Any]:
    """One key stands for the biases of all four of attention's maps."""
    return {"attention_bias": config.attention_bias or config.biases_attention_output}


def shortest_repeat(letters: str) -> str:
    """The shortest pattern that gives these letters when it is repeated."""
    starts = range(1, len(letters) + 1)
    return next((letters[:n] for n in starts if letters.startswith(letters[n:])), letters)
