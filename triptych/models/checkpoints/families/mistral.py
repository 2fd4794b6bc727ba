"""Mistral is the usual decoder with a sliding window, and Mixtral is Mistral with experts."""

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.families.decoder import Decoder
from triptych.models.checkpoints.rules import windows
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

_WINDOWS = windows(lambda table, index: True)
EXPERT_COUNTS = {"num_experts": "num_local_experts", "experts_per_token": "num_experts_per_tok"}


class Mistral(Decoder):
    architecture = "MistralForCausalLM"
    defaults = Decoder.defaults | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def read(self, table: Table) -> Fields:
        return _WINDOWS.read(table)

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        if config.window is None or "f" not in config.window_pattern:
            return {"sliding_window": config.window}
        names = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
        return names | _WINDOWS.write(config)


class Mixtral(Decoder):
    architecture = "MixtralForCausalLM"
    defaults = Mistral.defaults | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases = {"num_experts": "num_local_experts"}
    fields = Decoder.fields | EXPERT_COUNTS | {"window": "sliding_window"}
    names = Decoder.names | {
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    }
    other_names = {r"\.block_sparse_moe\.": ".mlp."}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {
            "num_local_experts": config.num_experts or config.experts_per_token,  # never dense
            "intermediate_size": config.d_expert or config.d_ff,
        }
