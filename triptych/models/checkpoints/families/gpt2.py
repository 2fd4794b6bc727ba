"""GPT-2: a pre-norm decoder, whose layers store (in, out) matrices with Q, K and V packed."""

from dataclasses import replace
from typing import Any, ClassVar

from triptych.models.checkpoints.family import (
    Family,
    Table,
    activation,
    activation_name,
    part_of_qkv,
)
from triptych.models.checkpoints.location import Location, Part
from triptych_specs.config import TransformerConfig


class Gpt2(Family):
    architecture = "GPT2LMHeadModel"
    fields: ClassVar[dict[str, str]] = {
        "tgt_vocab_size": "vocab_size",
        "d_model": "n_embd",
        "num_heads": "n_head",
        "num_decoder_layers": "n_layer",
        "max_len": "n_positions",
        "dropout": "resid_pdrop",
        "layer_norm_eps": "layer_norm_epsilon",
    }
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "scale_attn_weights": True,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    }
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    fixed: ClassVar[dict[str, Any]] = {
        "is_causal": True,
        "is_encoder_decoder": False,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    prefix = r"transformer\."
    names: ClassVar[dict[str, str]] = {
        r"decoder\.embedding\.tokens": "wte",
        r"decoder\.embedding\.positions": "wpe",
        r"decoder\.norm": "ln_f",
        r"decoder\.layers": "h",
        r"self_attention\.(query|key|value)": "attn.c_attn",
        r"self_attention\.output": "attn.c_proj",
        r"self_attention_norm": "ln_1",
        r"feed_forward\.hidden": "mlp.c_fc",
        r"feed_forward\.output": "mlp.c_proj",
        r"feed_forward_norm": "ln_2",
        r"^output": "lm_head",
    }

    def read_config(self, table: Table) -> TransformerConfig:
        config = TransformerConfig(
            **self.copied(table),
            tgt_pad_id=None,  # every id is a token
            num_encoder_layers=0,
            activation=activation(table["activation_function"]),
            norm_first=True,
            final_norm=True,
            positions="learned",
            scale_embeddings=False,
            attention_scale=None if table["scale_attn_weights"] else 1.0,
            output_bias=False,
            tie_embeddings="decoder" if table["tie_word_embeddings"] else "none",
        )
        return config.replace(d_ff=table.get("n_inner") or 4 * config.d_model)

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().write_config(config) | {
            "n_inner": config.d_ff,
            "activation_function": activation_name(config),
            "scale_attn_weights": config.attention_scale != 1,
            "tie_word_embeddings": config.ties_output,
        }

    def locate(self, name: str) -> Location:
        packed = part_of_qkv(name) or Part()
        return replace(super().locate(name), transposed=name == "output.weight", packed=packed)
