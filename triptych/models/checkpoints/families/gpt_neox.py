"""GPT-NeoX (Pythia): parallel sublayers, part of each head turned, Q, K and V packed by head."""

from dataclasses import replace
from typing import Any, ClassVar

from triptych.models.checkpoints.family import (
    Family,
    Table,
    activation,
    activation_name,
    part_of_qkv,
)
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.rotary import rope_parameters, rope_scaling, rotary_fields
from triptych_specs.config import TransformerConfig


class GptNeoX(Family):
    architecture = "GPTNeoXForCausalLM"
    fields: ClassVar[dict[str, str]] = {
        "tgt_vocab_size": "vocab_size",
        "d_model": "hidden_size",
        "num_heads": "num_attention_heads",
        "d_ff": "intermediate_size",
        "num_decoder_layers": "num_hidden_layers",
        "dropout": "hidden_dropout",
        "layer_norm_eps": "layer_norm_eps",
        "parallel_sublayers": "use_parallel_residual",
        "attention_bias": "attention_bias",
    }
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 50432,
        "hidden_size": 6144,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "intermediate_size": 24576,
        "hidden_act": "gelu",
        "hidden_dropout": 0.0,
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "use_parallel_residual": True,
        "attention_bias": True,
        "rotary_emb_base": 10000.0,
        "rotary_pct": 0.25,
    }
    fixed: ClassVar[dict[str, Any]] = {"is_causal": True, "is_encoder_decoder": False}
    prefix = r"gpt_neox\."
    names: ClassVar[dict[str, str]] = {
        r"^decoder\.norm": "final_layer_norm",
        r"^decoder\.": "",
        r"embedding\.tokens": "embed_in",
        r"^output": "embed_out",
        r"self_attention\.(query|key|value)": "attention.query_key_value",
        r"self_attention\.output": "attention.dense",
        r"self_attention_norm": "input_layernorm",
        r"feed_forward\.hidden": "mlp.dense_h_to_4h",
        r"feed_forward\.output": "mlp.dense_4h_to_h",
        r"feed_forward_norm": "post_attention_layernorm",
    }

    def read_config(self, table: Table) -> TransformerConfig:
        parameters = rope_parameters(
            table, rope_theta=table["rotary_emb_base"], partial_rotary_factor=table["rotary_pct"]
        )
        return TransformerConfig(
            **self.copied(table),
            tgt_pad_id=None,  # every id is a token
            num_encoder_layers=0,
            activation=activation(table["hidden_act"]),
            norm_first=True,
            final_norm=True,
            **rotary_fields(parameters, table["max_position_embeddings"]),
            rotary_fraction=parameters["partial_rotary_factor"],
            scale_embeddings=False,
            output_bias=False,
            tie_embeddings="decoder" if table["tie_word_embeddings"] else "none",
        )

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().write_config(config) | {
            "hidden_act": activation_name(config),
            "attention_bias": config.attention_bias or config.biases_attention_output,
            "max_position_embeddings": config.max_len,
            "rotary_emb_base": config.rotary_base,
            "rotary_pct": config.rotary_fraction,
            "rope_scaling": rope_scaling(config),
            "tie_word_embeddings": config.ties_output,
        }

    def locate(self, name: str) -> Location:
        location = super().locate(name)
        if name == "output.weight":  # as transformers 5 calls it
            return replace(location, names=("embed_out.weight", "lm_head.weight", *location.names))
        if packed := part_of_qkv(name):
            return replace(location, packed=packed, groups=self.config.num_heads)
        return location
