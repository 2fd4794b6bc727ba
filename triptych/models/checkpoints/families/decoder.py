"""Today's usual decoder: pre-norm, with RMSNorm, rotary positions, grouped queries and SwiGLU.

Most families are this one, stored under Llama's names, and say only how they differ.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.family import Family, Packing, Rule, rename, unsupported
from triptych.models.checkpoints.heads import SCORE, Head
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.rotary import rotary
from triptych.models.checkpoints.rules import TIED, activation_in
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig
from triptych_specs.shapes import Shape

DECODER: Fields = {
    "num_encoder_layers": 0,
    "tgt_pad_id": None,  # every id is a token
    "norm_first": True,
    "final_norm": True,
    "scale_embeddings": False,
    "output_bias": False,
}
USUAL_RULES = (activation_in("hidden_act"), TIED)
OUTPUT_NORMS = {
    r"self_attention_output_norm": "post_attention_layernorm",
    r"feed_forward_output_norm": "post_feedforward_layernorm",
}


class Decoder(Family):
    heads = SCORE | {"tokens": Head("score")}
    always = DECODER | {
        "dropout": 0.0,
        "norm": "rms",
        "gated_feed_forward": True,
        "attention_bias": False,
        "feed_forward_bias": False,
    }
    fields = {
        "tgt_vocab_size": "vocab_size",
        "d_model": "hidden_size",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "d_ff": "intermediate_size",
        "num_decoder_layers": "num_hidden_layers",
        "layer_norm_eps": "rms_norm_eps",
    }
    defaults = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
    }
    fixed = {"is_causal": True, "is_encoder_decoder": False}
    rules: tuple[Rule, ...] = (*USUAL_RULES, rotary())
    prefix = "model."
    names = {
        r"^decoder\.": "",
        r"embedding\.tokens": "embed_tokens",
        r"^output": "lm_head",
        r"self_attention_norm": "input_layernorm",
        r"feed_forward_norm": "post_attention_layernorm",
        r"self_attention\.(q|k)(uery|ey)_norm": r"self_attn.\1_norm",
        r"self_attention\.(q|k|v|o)(uery|ey|alue|utput)": r"self_attn.\1_proj",
        r"self_attention\.": "self_attn.",
        r"feed_forward\.": "mlp.",
        r"\.gate\.": ".gate_proj.",
        r"\.hidden\.": ".up_proj.",
        r"\.output\.": ".down_proj.",
        r"\.router\.": ".gate.",
    }
    # Most are published with tensors for each expert. transformers can also save them stacked.
    stacked_names = {
        r"experts\.\d+\.(gate|hidden)": "experts.gate_up_proj",
        r"experts\.\d+\.output": "experts.down_proj",
        r"_proj\.weight": "_proj",
        r"_proj\.bias": "_proj_bias",
    }
    packings: tuple[Packing, ...] = (Packing("gate_up_proj", ("gate", "hidden")),)

    def locate(self, name: str, config: TransformerConfig, shapes: Mapping[str, Shape]) -> Location:
        location = super().locate(name, config, shapes)
        if ".experts." not in name or location.stacked:
            return location
        stacked = rename(rename(name, self.stacked_names), Decoder.names)
        return replace(location, otherwise=self._location(name, (stacked,), config, shapes))

    def kind_of(self, stored_name: str) -> str:
        """Layers that predict further tokens may be numbered on from the model's own."""
        layer, depth = re.search(r"layers\.(\d+)\.", stored_name), self.config.num_decoder_layers
        extra = self.table.get("num_nextn_predict_layers")
        if layer and isinstance(extra, int) and 0 <= int(layer[1]) - depth < extra:
            return super().kind_of(f"mtp.{stored_name}")
        return super().kind_of(stored_name)


class LanguageModelOf(Family):
    """Put before a family, it reads that family out of a checkpoint that can also see."""

    architecture = ""
    is_multimodal = True

    def __init__(self, table: Table) -> None:
        text = table.get("text_config") or {}
        if not isinstance(text, dict):
            raise unsupported("text_config", text)
        # transformers builds the language model from `text_config` alone, whatever is beside it.
        inner = {*self.defaults, "rope_parameters", "rope_scaling", "layer_types"}
        inner |= {"partial_rotary_factor", "original_max_position_embeddings"}
        inner -= {"tie_word_embeddings", "pad_token_id"}
        super().__init__(text | {key: x for key, x in table.items() if key not in inner})
