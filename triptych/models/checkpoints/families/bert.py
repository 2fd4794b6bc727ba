"""BERT: an encoder with learned positions and segment types."""

from typing import TYPE_CHECKING

from triptych.models.checkpoints.family import Family, Rule
from triptych.models.checkpoints.heads import USUAL_HEADS, Head
from triptych.models.checkpoints.rules import activation_in
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored


class Bert(Family):
    architecture = "BertModel"
    heads = USUAL_HEADS | {"sequence": Head("classifier", True, "pooler.dense", "tanh")}
    fields = {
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
    defaults = {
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
    fixed = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "is_causal": False,
        "is_encoder_decoder": False,
        "add_cross_attention": False,
    }
    always = {
        "num_decoder_layers": 0,
        "positions": "learned",
        "embedding_norm": True,
        "scale_embeddings": False,
    }
    rules: tuple[Rule, ...] = (activation_in("hidden_act"),)
    more_dropouts: tuple[str, ...] = ("attention_probs_dropout_prob",)
    prefix = "bert."
    names = {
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
    other_names = {r"LayerNorm\.weight": "LayerNorm.gamma", r"LayerNorm\.bias": "LayerNorm.beta"}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {"type_vocab_size": config.type_vocab_size or 1}

    def stand_ins(self) -> "dict[str, Stored]":
        import numpy as np

        width = self.config.d_model
        pooler = {"pooler.dense.weight": np.eye(width), "pooler.dense.bias": np.zeros(width)}
        return {} if self.config.num_labels else pooler
