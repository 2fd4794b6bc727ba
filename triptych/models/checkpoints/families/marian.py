"""Marian (opus-mt): the paper's own architecture, stored under BART's names."""

from typing import TYPE_CHECKING

from triptych.models.checkpoints.equivalence import Fields, sinusoids
from triptych.models.checkpoints.families.bart import Bart
from triptych.models.checkpoints.family import Family
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored, TensorFile


class Marian(Bart):
    architecture = "MarianMTModel"
    heads = {}
    starts_with = Family.starts_with
    defaults = Bart.defaults | {
        "vocab_size": 58101,
        "share_encoder_decoder_embeddings": True,
        **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 58100),
    }
    fixed = Bart.fixed | {
        "normalize_embedding": False,
        "static_position_embeddings": True,
    }
    always = {"positions": "sinusoidal_halves"}

    def read(self, table: Table) -> Fields:
        shared = table["share_encoder_decoder_embeddings"]
        own_vocab_size = None if shared else table.get("decoder_vocab_size")
        tie = "all" if shared else "decoder"
        return super().read(table) | {
            "tgt_vocab_size": own_vocab_size or table["vocab_size"],
            "tgt_pad_id": None,
            "tie_embeddings": tie if table["tie_word_embeddings"] else "none",
        }

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return super().write(config) | {
            "decoder_vocab_size": config.tgt_vocab_size,
            "share_encoder_decoder_embeddings": config.tie_embeddings == "all",
            "tie_word_embeddings": config.ties_output,
        }

    def refine(self, tensors: "TensorFile") -> TransformerConfig:
        # transformers uses a stored position table, even one that is only rounded to 16 bits.
        config = super().refine(tensors)
        names = [self.find(f"{x}.embedding.positions.weight", tensors) for x in config.stacks]
        if all(_is_sinusoidal(tensors.read(name)) for name in names if name):
            return config
        return config.replace(positions="learned")

    def with_tensors_for(self, wanted: TransformerConfig) -> TransformerConfig:
        config = super().with_tensors_for(wanted)
        return config.replace(positions="learned") if wanted.positions == "learned" else config

    @property
    def has_shared_table(self) -> bool:
        return bool(self.table.get("share_encoder_decoder_embeddings", True))


def _is_sinusoidal(table: "Stored") -> bool:
    import numpy as np

    if table.ndim != 2 or table.shape[1] % 2:
        return False
    return bool(np.abs(table - sinusoids(*table.shape)).max() < 1e-6)
