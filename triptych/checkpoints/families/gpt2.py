"""GPT-2: a pre-norm decoder, whose layers store (in, out) matrices with Q, K and V packed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from triptych.checkpoints.family import Family, Location, activation, rename
from triptych.checkpoints.files import Files
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.text.tokenization import Tokenizer

_NAMES = {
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
_THIRDS = {"query": 0, "key": 1, "value": 2}


class Gpt2(Family):
    prefix = "transformer."
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "eos_token_id": 50256,
    }
    fixed: ClassVar[dict[str, Any]] = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }

    def read_config(self, table: Mapping[str, Any]) -> TransformerConfig:
        config = TransformerConfig(
            tgt_vocab_size=table["vocab_size"],
            tgt_pad_id=None,  # every id is a token
            d_model=table["n_embd"],
            num_heads=table["n_head"],
            num_encoder_layers=0,
            num_decoder_layers=table["n_layer"],
            max_len=table["n_positions"],
            dropout=table["resid_pdrop"],
            activation=activation(table["activation_function"]),
            layer_norm_eps=table["layer_norm_epsilon"],
            norm_first=True,
            final_norm=True,
            positions="learned",
            scale_embeddings=False,
            output_bias=False,
            tie_embeddings="decoder" if table["tie_word_embeddings"] else "none",
        )
        return config.replace(d_ff=table.get("n_inner") or 4 * config.d_model)

    def locate(self, name: str) -> Location:
        stored = rename(name, _NAMES)
        if stored == "wte.weight" and self.config.tie_embeddings != "none":
            return Location((stored, "lm_head.weight"), tied=True)
        third = _THIRDS.get(name.split(".")[-2])
        return Location((stored,), transposed=name == "output.weight", third=third)

    def tokenizer(self, files: Files) -> "Tokenizer | None":
        from triptych.checkpoints.vocabularies import byte_pairs

        return super().tokenizer(files) or byte_pairs(files, wrap=False)
