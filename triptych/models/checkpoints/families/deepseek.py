"""DeepSeek-V3 (and Kimi K2): latent attention, and experts chosen by sigmoid scores, in groups."""

import math

from triptych.models.checkpoints.equivalence import Fields, spelled_out
from triptych.models.checkpoints.families.decoder import USUAL_RULES, Decoder
from triptych.models.checkpoints.family import Packing, Rule, unsupported
from triptych.models.checkpoints.rotary import rotary, sharpening
from triptych.models.checkpoints.rules import ATTENTION_BIAS, pattern_of
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig


def _read_experts(table: Table) -> Fields:
    if table["n_routed_experts"] < 2 * table["n_group"]:  # a group counts for its best two
        raise unsupported("n_group", table["n_group"])
    return {
        "router_scores": "sigmoid",
        "selection_bias": True,
        "renormalize_experts": table["norm_topk_prob"] or False,  # it may be null
        "num_experts": table["n_routed_experts"],
        "d_shared_expert": table["n_shared_experts"] * table["moe_intermediate_size"] or None,
        "expert_pattern": pattern_of(table, lambda i: "ed"[i < table["first_k_dense_replace"]]),
    }


def _write_experts(config: TransformerConfig) -> Table:
    fields = spelled_out(config)
    return {
        "n_routed_experts": config.num_experts or max(config.experts_per_token, 2),
        "n_shared_experts": (config.d_shared_expert or 0) // fields["d_expert"] or 1,
        "first_k_dense_replace": len(fields["expert_pattern"].partition("e")[0]),
    }


class SigmoidExperts(Decoder):
    """The experts alone, which other families have taken over."""

    aliases = {
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    fixed = Decoder.fixed | {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
    defaults = Decoder.defaults | {
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    }
    fields = Decoder.fields | {
        "experts_per_token": "num_experts_per_tok",
        "d_expert": "moe_intermediate_size",
        "renormalize_experts": "norm_topk_prob",
        "expert_groups": "n_group",
        "groups_per_token": "topk_group",
        "expert_scale": "routed_scaling_factor",
    }
    rules: tuple[Rule, ...] = (*USUAL_RULES, Rule(_read_experts, _write_experts))
    names = Decoder.names | {
        r"\.shared\.": ".shared_experts.",
        r"routing\.selection_bias": "gate.e_score_correction_bias",
    }


class DeepseekV3(SigmoidExperts):
    architecture = "DeepseekV3ForCausalLM"
    came_with_code = True
    defaults = SigmoidExperts.defaults | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
    }
    always = Decoder.always | {"latent_norm_eps": 1e-6}  # whatever rms_norm_eps says
    fields = SigmoidExperts.fields | {
        "d_latent": "kv_lora_rank",
        "d_query_latent": "q_lora_rank",
        "head_size": "qk_nope_head_dim",
        "d_shared_key": "qk_rope_head_dim",
        "value_head_size": "v_head_dim",
    }
    rules = (*SigmoidExperts.rules, rotary(), ATTENTION_BIAS)
    names = {
        r"\.query_latent\.": ".q_a_proj.",
        r"\.query_latent_norm": ".q_a_layernorm",
        r"\.(latent|shared_key)\.": ".kv_a_proj_with_mqa.",
        r"\.latent_norm": ".kv_a_layernorm",
        r"\.(key|value)\.": ".kv_b_proj.",
        **SigmoidExperts.names,
    }
    packings = (
        *Decoder.packings,
        Packing("kv_a_proj_with_mqa", ("latent", "shared_key")),
        Packing("kv_b_proj", ("key", "value"), lambda config: config.num_heads),
    )

    def read(self, table: Table) -> Fields:
        if table["kv_lora_rank"] is None:
            raise unsupported("kv_lora_rank", None)
        own = table.get("rope_scaling") or table.get("rope_parameters") or {}
        is_scaled = own.get("rope_type", own.get("type", "default")) != "default"
        weight = own.get("mscale_all_dim") if is_scaled else None
        size = table["qk_nope_head_dim"] + table["qk_rope_head_dim"]
        scale = sharpening(own["factor"], weight) ** 2 * size**-0.5 if weight else None
        positions = "rotary" if table["rope_interleave"] else "rotary_halves"
        return {"attention_scale": scale, "positions": positions}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        scaling = rotary().write(config)["rope_scaling"]
        if scaling and config.attention_scale and config.rotary_factor > 1:
            sharper = math.sqrt(
                config.attention_scale * (config.d_head + config.d_shared_key) ** 0.5
            )
            scaling["mscale_all_dim"] = (sharper - 1) / (sharpening(config.rotary_factor, 1) - 1)
        return {
            "head_dim": config.d_shared_key,
            "rope_interleave": config.positions == "rotary",
            "rope_scaling": scaling,
        }

    def stored_name(self, name: str) -> str:
        query = ".q_b_proj." if self.config.d_query_latent else ".q_proj."
        return super().stored_name(name).replace(".q_proj.", query)
