"""MiniMax-M2: Mixtral with sigmoid scores, a selection bias, and a QK-norm across all heads."""

from triptych.models.checkpoints.families.decoder import USUAL_RULES, Decoder
from triptych.models.checkpoints.families.mistral import EXPERT_COUNTS, Mixtral
from triptych.models.checkpoints.rotary import PARTIAL_ROTARY
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig


class MiniMaxM2(Mixtral):
    architecture = "MiniMaxM2ForCausalLM"
    came_with_code = True
    heads = {}
    defaults = Decoder.defaults | {
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    fixed = Decoder.fixed | {
        **dict.fromkeys(["use_qk_norm", "use_routing_bias"], True),
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "sliding_window": None,
    }
    always = Decoder.always | {
        **dict.fromkeys(["qk_norm", "qk_norm_across_heads", "selection_bias"], True),
        "router_scores": "sigmoid",
    }
    fields = Decoder.fields | EXPERT_COUNTS
    rules = (*USUAL_RULES, PARTIAL_ROTARY)
    names = Mixtral.names | {r"routing\.selection_bias": "e_score_correction_bias"}

    def read_config(self, table: Table) -> TransformerConfig:
        if table.get("rotary_dim") is not None:
            table = {"partial_rotary_factor": table["rotary_dim"] / table["head_dim"]} | table
        return super().read_config(table)
