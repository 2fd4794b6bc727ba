"""Gemma: the usual decoder with norms on both sides of a sublayer, and windows in some layers.

Gemma 2 has soft caps. Gemma 3 has QK-norm, and other rotary positions where there is a window.
"""

from triptych.models.checkpoints.equivalence import spelled_out
from triptych.models.checkpoints.families.decoder import OUTPUT_NORMS, Decoder, LanguageModelOf
from triptych.models.checkpoints.family import Rule
from triptych.models.checkpoints.heads import SCORE
from triptych.models.checkpoints.rotary import rotary, rotary_by_layer_type
from triptych.models.checkpoints.rules import ATTENTION_BIAS, TIED, activation_in, windows
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

_RULES = (
    activation_in("hidden_activation"),
    ATTENTION_BIAS,
    TIED,
    Rule(
        lambda table: {"attention_scale": table["query_pre_attn_scalar"] ** -0.5},
        lambda x: {"query_pre_attn_scalar": max(round(spelled_out(x)["attention_scale"] ** -2), 1)},
    ),
)


class Gemma2(Decoder):
    architecture = "Gemma2ForCausalLM"
    heads_divide_width = True
    defaults = Decoder.defaults | {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    fixed = Decoder.fixed | {"use_bidirectional_attention": False}
    always = Decoder.always | {"scale_embeddings": True, "sandwich_norm": True}
    fields = Decoder.fields | {
        "logit_cap": "final_logit_softcapping",
        "attention_cap": "attn_logit_softcapping",
    }
    rules = (*_RULES, rotary(), windows(lambda table, index: index % 2 == 0))
    names = {
        **OUTPUT_NORMS,
        **Decoder.names,
        r"feed_forward_norm": "pre_feedforward_layernorm",
    }
    less_one = r"norm\.weight$"

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        # Only the eager attention applies a soft cap.
        return {"attn_implementation": "eager"} if config.attention_cap else {}


class Gemma3(Gemma2):
    architecture, stem = "Gemma3ForCausalLM", "Gemma3Text"
    heads = SCORE
    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    always = Gemma2.always | {"qk_norm": True}
    # transformers reads attn_logit_softcapping for this family, but never applies it.
    fields = Decoder.fields | {"logit_cap": "final_logit_softcapping"}
    rules = (
        *_RULES,
        rotary_by_layer_type(lambda table: table["rope_local_base_freq"]),
        windows(lambda table, index: (index + 1) % table["sliding_window_pattern"] > 0),
    )

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {"rope_local_base_freq": config.window_rotary_base or config.rotary_base}


class Gemma3WithImages(LanguageModelOf, Gemma3):
    fields = Decoder.fields  # the head belongs to the outer model, which has no soft cap
