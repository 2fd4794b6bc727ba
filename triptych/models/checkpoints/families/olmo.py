"""OLMo 2: a norm after each sublayer only, and a QK-norm across all heads. OLMo 3 has windows."""

from triptych.models.checkpoints.families.decoder import OUTPUT_NORMS, USUAL_RULES, Decoder
from triptych.models.checkpoints.family import Rule
from triptych.models.checkpoints.heads import SCORE
from triptych.models.checkpoints.rotary import rotary_by_layer_type
from triptych.models.checkpoints.rules import ATTENTION_BIAS, windows

_BASE = 5e5


class Olmo2(Decoder):
    architecture = "Olmo2ForCausalLM"
    heads = SCORE
    defaults = Decoder.defaults | {"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1}
    always = Decoder.always | {
        **dict.fromkeys(["norm_after_sublayer", "qk_norm", "qk_norm_across_heads"], True),
        "norm_first": False,
    }
    rules: tuple[Rule, ...] = (*Decoder.rules, ATTENTION_BIAS)
    names = OUTPUT_NORMS | Decoder.names


class Olmo3(Olmo2):
    architecture = "Olmo3ForCausalLM"
    defaults = Olmo2.defaults | {"rope_theta": _BASE, "sliding_window": 4096}
    rules = (
        *USUAL_RULES,
        ATTENTION_BIAS,
        rotary_by_layer_type(lambda table: _BASE),  # transformers keeps rope_theta from these
        windows(lambda table, index: index % 4 != 3),
    )
