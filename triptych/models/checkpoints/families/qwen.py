"""Qwen2 is the usual decoder with biases on Q, K and V. Qwen3 has QK-norm, and maybe experts."""

from triptych.models.checkpoints.equivalence import Fields, spelled_out
from triptych.models.checkpoints.families.decoder import USUAL_RULES, Decoder, LanguageModelOf
from triptych.models.checkpoints.family import Rule
from triptych.models.checkpoints.rotary import rotary
from triptych.models.checkpoints.rules import ATTENTION_BIAS, pattern_of, windows
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

# Despite its name, `max_window_layers` counts the first layers, which have no window.
_LATER_WINDOWS = windows(lambda table, i: i >= table["max_window_layers"], "use_sliding_window")


def _read_experts(table: Table) -> Fields:
    dense, step = table["mlp_only_layers"] or [], table["decoder_sparse_step"]
    return {"expert_pattern": pattern_of(table, lambda i: "ed"[i in dense or (i + 1) % step > 0])}


def _write_experts(config: TransformerConfig) -> Table:
    letters = spelled_out(config)["expert_pattern"]
    return {
        "num_experts": config.num_experts or config.experts_per_token,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [index for index, letter in enumerate(letters) if letter == "d"],
    }


EXPERT_LAYERS = Rule(_read_experts, _write_experts)
EXPERT_FIELDS = {
    "num_experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "d_expert": "moe_intermediate_size",
}


class Qwen2(Decoder):
    architecture = "Qwen2ForCausalLM"
    defaults = Decoder.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    always = Decoder.always | {"attention_bias": True, "attention_output_bias": False}
    rules = (*USUAL_RULES, rotary(), _LATER_WINDOWS)


class Qwen3(Decoder):
    architecture = "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128}
    always = Decoder.always | {"qk_norm": True}
    rules = (*Qwen2.rules, ATTENTION_BIAS)


class Qwen3WithImages(LanguageModelOf, Qwen3):
    defaults = Qwen3.defaults | {"max_position_embeddings": 128000, "rope_theta": 5e5}


class Qwen3Moe(Decoder):
    architecture = "Qwen3MoeForCausalLM"
    defaults = Qwen2.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    aliases = {"num_local_experts": "num_experts"}
    always = Qwen3.always
    fields = Decoder.fields | EXPERT_FIELDS | {"renormalize_experts": "norm_topk_prob"}
    rules = (*USUAL_RULES, rotary(), ATTENTION_BIAS, EXPERT_LAYERS)

    def read(self, table: Table) -> Fields:
        return {"window": table["sliding_window"] if table["use_sliding_window"] else None}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {"use_sliding_window": config.window is not None, "sliding_window": config.window}
