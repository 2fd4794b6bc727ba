"""BERT: an encoder with learned positions and segment types."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from triptych.checkpoints.family import Family, Location, activation, is_matrix, rename
from triptych.checkpoints.files import Files
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.text.tokenization import Tokenizer

_NAMES = {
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
_OLDER_NAMES = {r"LayerNorm\.weight": "LayerNorm.gamma", r"LayerNorm\.bias": "LayerNorm.beta"}


class Bert(Family):
    prefix = "bert."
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
        "add_cross_attention": False,
    }

    def read_config(self, table: Mapping[str, Any]) -> TransformerConfig:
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
        stored = rename(name, _NAMES)
        return Location((stored, rename(stored, _OLDER_NAMES)), transposed=is_matrix(name))

    def tokenizer(self, files: Files) -> "Tokenizer | None":
        from triptych.checkpoints.vocabularies import word_pieces

        return super().tokenizer(files) or word_pieces(files)
