"""BERT: an encoder with learned positions and segment types."""

from dataclasses import replace
from typing import Any, ClassVar

from triptych.checkpoints.family import Family, Table, activation, rename
from triptych.checkpoints.location import Location
from triptych_specs.config import TransformerConfig

_OLDER_NAMES = {r"LayerNorm\.weight": "LayerNorm.gamma", r"LayerNorm\.bias": "LayerNorm.beta"}


class Bert(Family):
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
    }
    fixed: ClassVar[dict[str, Any]] = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "is_causal": False,
        "is_encoder_decoder": False,
        "add_cross_attention": False,
    }
    prefix = r"bert\."
    names: ClassVar[dict[str, str]] = {
        r"encoder\.embedding\.": "embeddings.",
        r"\.tokens": ".word_embeddings",
        r"\.positions": ".position_embeddings",
        r"\.types": ".token_type_embeddings",
        r"\.norm": ".LayerNorm",
        r"\.layers": ".layer",
        r"self_attention\.output": "attention.output.dense",
        r"self_attention_norm": "attention.output.LayerNorm",
        r"self_attention": "attention.self",
        r"feed_forward\.hidden": "intermediate.dense",
        r"feed_forward\.output": "output.dense",
        r"feed_forward_norm": "output.LayerNorm",
    }

    def read_config(self, table: Table) -> TransformerConfig:
        return TransformerConfig(
            src_vocab_size=table["vocab_size"],
            src_pad_id=table["pad_token_id"],
            d_model=table["hidden_size"],
            num_heads=table["num_attention_heads"],
            d_ff=table["intermediate_size"],
            num_encoder_layers=table["num_hidden_layers"],
            num_decoder_layers=0,
            max_len=table["max_position_embeddings"],
            type_vocab_size=table["type_vocab_size"],
            dropout=table["hidden_dropout_prob"],
            activation=activation(table["hidden_act"]),
            layer_norm_eps=table["layer_norm_eps"],
            positions="learned",
            embedding_norm=True,
            scale_embeddings=False,
        )

    def locate(self, name: str) -> Location:
        location = super().locate(name)
        return replace(location, names=(location.names[0], rename(location.names[0], _OLDER_NAMES)))
