"""BART: the paper's two stacks, with learned positions and a norm after each embedding."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from triptych.checkpoints.family import Family, Location, activation, is_matrix, rename
from triptych.checkpoints.files import Files
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from triptych.checkpoints.tensors import Stored
    from triptych.text.tokenization import Tokenizer

_NAMES = {
    r"embedding\.tokens": "embed_tokens",
    r"embedding\.positions": "embed_positions",
    r"embedding\.norm": "layernorm_embedding",
    r"attention\.(q|k|v)(uery|ey|alue)": r"attention.\1_proj",
    r"attention\.output": "attention.out_proj",
    r"attention_norm": "attention_layer_norm",
    r"self_attention": "self_attn",
    r"cross_attention": "encoder_attn",
    r"feed_forward\.hidden": "fc1",
    r"feed_forward\.output": "fc2",
    r"feed_forward_norm": "final_layer_norm",
    r"^output": "lm_head",
}


class Bart(Family):
    prefix = "model."
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 50265,
        "d_model": 1024,
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 12),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 16),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 4096),
        "max_position_embeddings": 1024,
        "activation_function": "gelu",
        "dropout": 0.1,
        "scale_embedding": False,
        "tie_word_embeddings": True,
        "pad_token_id": 1,
        **dict.fromkeys(["eos_token_id", "decoder_start_token_id", "forced_eos_token_id"], 2),
    }
    fixed: ClassVar[dict[str, Any]] = {
        "is_encoder_decoder": True,
        "normalize_before": False,
        "add_final_layer_norm": False,
        "normalize_embedding": True,
        "static_position_embeddings": False,
    }

    def read_config(self, table: Mapping[str, Any]) -> TransformerConfig:
        return TransformerConfig(
            **self.read_stacks(table),
            tgt_vocab_size=table["vocab_size"],
            tgt_pad_id=table["pad_token_id"],
            positions="learned",
            position_offset=2,
            embedding_norm=True,
            output_bias=False,
            tie_embeddings="all" if table["tie_word_embeddings"] else "none",
        )

    def read_stacks(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that Marian spells the same way."""
        for size in ("attention_heads", "ffn_dim"):
            encoder, decoder = table[f"encoder_{size}"], table[f"decoder_{size}"]
            if encoder != decoder:
                raise InputError(f"encoder_{size} {encoder} and decoder_{size} {decoder} differ")
        return {
            "src_vocab_size": table["vocab_size"],
            "src_pad_id": table["pad_token_id"],
            "d_model": table["d_model"],
            "num_heads": table["encoder_attention_heads"],
            "d_ff": table["encoder_ffn_dim"],
            "num_encoder_layers": table["encoder_layers"],
            "num_decoder_layers": table["decoder_layers"],
            "max_len": table["max_position_embeddings"],
            "dropout": table["dropout"],
            "activation": activation(table["activation_function"]),
            "scale_embeddings": table["scale_embedding"],
        }

    def locate(self, name: str) -> Location:
        if name == "output.bias":
            return Location(("final_logits_bias",), optional=True)
        stored = rename(name, _NAMES)
        if not name.endswith("tokens.weight"):
            return Location((stored,), transposed=is_matrix(name))
        if self.config.tie_embeddings == "all":
            aliases = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
            return Location(tuple(f"{alias}.weight" for alias in aliases), tied=True)
        if self.config.tie_embeddings == "decoder" and name.startswith("decoder"):
            return Location((stored, "lm_head.weight"), tied=True)
        return Location((stored, "shared.weight"))

    def refine(self, read: Callable[[str], "Stored | None"]) -> TransformerConfig:
        # A buffer that is nearly always zeros, and then no part of the parameter count.
        bias = read("final_logits_bias")
        is_used = bias is not None and bool(bias.any())
        return self.config.replace(output_bias=True) if is_used else self.config

    def tokenizer(self, files: Files) -> "Tokenizer | None":
        from triptych.checkpoints.vocabularies import byte_pairs

        return super().tokenizer(files) or byte_pairs(files, wrap=True)
