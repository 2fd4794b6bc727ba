"""GLM-4.5: DeepSeek-V3's experts, with grouped attention that turns part of each head."""

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.families.deepseek import SigmoidExperts
from triptych.models.checkpoints.rotary import PARTIAL_ROTARY
from triptych.system.config_files import Table


class Glm4Moe(SigmoidExperts):
    architecture = "Glm4MoeForCausalLM"
    heads = {}
    defaults = SigmoidExperts.defaults | {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
        "n_routed_experts": 128,
        "moe_intermediate_size": 1408,
        "routed_scaling_factor": 1.0,
        **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    }
    always = SigmoidExperts.always | {"attention_output_bias": False}
    fields = SigmoidExperts.fields | {"attention_bias": "attention_bias", "qk_norm": "use_qk_norm"}
    rules = (*SigmoidExperts.rules, PARTIAL_ROTARY)

    def read(self, table: Table) -> Fields:
        rounded_down = table["hidden_size"] // table["num_attention_heads"]
        return {"head_size": table["head_dim"] or rounded_down}
