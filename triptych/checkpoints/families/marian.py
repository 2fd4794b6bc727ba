"""Marian (opus-mt): the paper's own architecture, stored under BART's names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from triptych.checkpoints.families.bart import Bart
from triptych.checkpoints.files import Files
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.text.tokenization import Tokenizer


class Marian(Bart):
    defaults: ClassVar[dict[str, Any]] = Bart.defaults | {
        "vocab_size": 58101,
        "share_encoder_decoder_embeddings": True,
        **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 58100),
        **dict.fromkeys(["eos_token_id", "forced_eos_token_id"], 0),
    }
    fixed: ClassVar[dict[str, Any]] = Bart.fixed | {
        "normalize_embedding": False,
        "static_position_embeddings": True,
    }

    def read_config(self, table: Mapping[str, Any]) -> TransformerConfig:
        shared = table["share_encoder_decoder_embeddings"]
        tie: Literal["all", "decoder"] = "all" if shared else "decoder"
        own_vocab_size = None if shared else table.get("decoder_vocab_size")
        return TransformerConfig(
            **self.read_stacks(table),
            tgt_vocab_size=own_vocab_size or table["vocab_size"],
            tgt_pad_id=None,  # decoding starts from the pad id, which must stay visible
            positions="sinusoidal_halves",
            tie_embeddings=tie if table["tie_word_embeddings"] else "none",
        )

    def tokenizer(self, files: Files) -> "Tokenizer | None":
        from triptych.checkpoints.sentence_pieces import MarianTokenizer

        return MarianTokenizer(files) if files.find("source.spm") else None
