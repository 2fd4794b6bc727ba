"""BERT: an encoder with learned positions and segment types."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from triptych.models.checkpoints.family import Family, Table, activation, activation_name, rename
from triptych.models.checkpoints.location import Location
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored

_OLDER_NAMES = {r"LayerNorm\.weight": "LayerNorm.gamma", r"LayerNorm\.bias": "LayerNorm.beta"}


class Bert(Family):
    architecture = "BertModel"
    fields: ClassVar[dict[str, str]] = {
        "src_vocab_size": "vocab_size",
        "src_pad_id": "pad_token_id",
        "d_model": "hidden_size",
        "num_heads": "num_attention_heads",
        "d_ff": "intermediate_size",
        "num_encoder_layers": "num_hidden_layers",
        "max_len": "max_position_embeddings",
        "type_vocab_size": "type_vocab_size",
        "dropout": "hidden_dropout_prob",
        "layer_norm_eps": "layer_norm_eps",
    }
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
            **self.copied(table),
            num_decoder_layers=0,
            activation=activation(table["hidden_act"]),
            positions="learned",
            embedding_norm=True,
            scale_embeddings=False,
        )

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().write_config(config) | {
            "type_vocab_size": config.type_vocab_size or 1,
            "hidden_act": activation_name(config),
        }

    def locate(self, name: str) -> Location:
        location = super().locate(name)
        return replace(location, names=(location.names[0], rename(location.names[0], _OLDER_NAMES)))

    def stand_ins(self) -> "dict[str, Stored]":
        import numpy as np

        width = self.config.d_model
        return {"pooler.dense.weight": np.eye(width), "pooler.dense.bias": np.zeros(width)}
