"""DistilBERT: BERT without segment types, under other names."""

from typing import TYPE_CHECKING, Any, ClassVar

from triptych.models.checkpoints.families.bert import Bert
from triptych.models.checkpoints.family import Table, activation, activation_name
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored


class DistilBert(Bert):
    architecture = "DistilBertModel"
    fields: ClassVar[dict[str, str]] = {
        "src_vocab_size": "vocab_size",
        "src_pad_id": "pad_token_id",
        "d_model": "dim",
        "num_heads": "n_heads",
        "d_ff": "hidden_dim",
        "num_encoder_layers": "n_layers",
        "max_len": "max_position_embeddings",
        "dropout": "dropout",
    }
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 30522,
        "dim": 768,
        "n_layers": 6,
        "n_heads": 12,
        "hidden_dim": 3072,
        "max_position_embeddings": 512,
        "activation": "gelu",
        "dropout": 0.1,
        "pad_token_id": 0,
    }
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    prefix = r"distilbert\."
    names: ClassVar[dict[str, str]] = {
        r"encoder\.embedding\.": "embeddings.",
        r"\.tokens": ".word_embeddings",
        r"\.positions": ".position_embeddings",  # stored even if they are sinusoids
        r"\.norm": ".LayerNorm",
        r"encoder\.layers": "transformer.layer",
        r"self_attention\.(q|k|v|out)(uery|ey|alue|put)": r"attention.\1_lin",
        r"self_attention_norm": "sa_layer_norm",
        r"feed_forward\.hidden": "ffn.lin1",
        r"feed_forward\.output": "ffn.lin2",
        r"feed_forward_norm": "output_layer_norm",
    }

    def read_config(self, table: Table) -> TransformerConfig:
        return TransformerConfig(
            **self.copied(table),
            num_decoder_layers=0,
            activation=activation(table["activation"]),
            layer_norm_eps=1e-12,
            positions="learned",
            embedding_norm=True,
            scale_embeddings=False,
        )

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        return super(Bert, cls).write_config(config) | {"activation": activation_name(config)}

    def stand_ins(self) -> "dict[str, Stored]":
        return {}  # it has no pooler
