"""BART: the paper's two stacks, with learned positions and a norm after each embedding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.family import Family
from triptych.models.checkpoints.heads import Head
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.rules import activation_in
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.shapes import Shape

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import TensorFile


class Bart(Family):
    architecture = "BartForConditionalGeneration"
    heads = {
        "sequence": Head("classification_head.out_proj", True, "classification_head.dense", "tanh"),
        "spans": Head("qa_outputs"),
    }
    starts_with: tuple[str, ...] = ("eos",)
    fields = {
        "src_vocab_size": "vocab_size",
        "src_pad_id": "pad_token_id",
        "d_model": "d_model",
        "num_heads": "encoder_attention_heads",
        "d_ff": "encoder_ffn_dim",
        "num_encoder_layers": "encoder_layers",
        "num_decoder_layers": "decoder_layers",
        "max_len": "max_position_embeddings",
        "dropout": "dropout",
        "scale_embeddings": "scale_embedding",
    }
    defaults = {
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
        "decoder_start_token_id": 2,
    }
    aliases = {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }
    fixed = {
        "is_encoder_decoder": True,
        "is_causal": None,
        "normalize_before": False,
        "add_final_layer_norm": False,
        "normalize_embedding": True,
        "static_position_embeddings": False,
    }
    always = {
        "positions": "learned",
        "position_offset": 2,
        "embedding_norm": True,
        "output_bias": False,
    }
    rules = (activation_in("activation_function"),)
    prefix = "model."
    shared_table = "shared.weight"
    names = {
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
        r"^output\.weight": "lm_head.weight",
        r"^output\.bias": "final_logits_bias",
    }

    def read(self, table: Table) -> Fields:
        for size in ("attention_heads", "ffn_dim"):
            encoder, decoder = table[f"encoder_{size}"], table[f"decoder_{size}"]
            if encoder != decoder:
                raise InputError(f"encoder_{size} {encoder} and decoder_{size} {decoder} differ")
        pad = table["pad_token_id"]  # which must stay visible if decoding starts from it
        return {
            "tgt_vocab_size": table["vocab_size"],
            "tgt_pad_id": None if pad == table["decoder_start_token_id"] else pad,
            "tie_embeddings": "all" if table["tie_word_embeddings"] else "none",
        }

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {
            "encoder_layers": config.num_encoder_layers or 1,  # it always has both stacks
            "decoder_layers": config.num_decoder_layers or 1,
            "decoder_attention_heads": config.num_heads,
            "decoder_ffn_dim": config.d_ff,
            "tie_word_embeddings": config.tie_embeddings == "all",
            "is_encoder_decoder": True,
        }

    def locate(self, name: str, config: TransformerConfig, shapes: Mapping[str, Shape]) -> Location:
        location = super().locate(name, config, shapes)
        return replace(location, optional=True, unit_axis=0) if name == "output.bias" else location

    def refine(self, tensors: "TensorFile") -> TransformerConfig:
        # A buffer that is nearly always zeros, and then no part of the parameter count.
        config, bias = super().refine(tensors), self.find("output.bias", tensors)
        is_used = bias is not None and bool(tensors.read(bias).any())
        return config.replace(output_bias=True) if is_used else config

    def with_tensors_for(self, wanted: TransformerConfig) -> TransformerConfig:
        return self.config.replace(output_bias=True) if wanted.output_bias else self.config
