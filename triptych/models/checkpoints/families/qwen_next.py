"""Qwen3-Next and Qwen3.5: the gated delta rule in most layers, and gated attention in the rest."""

import re
from collections.abc import Mapping
from dataclasses import replace

from triptych.models.checkpoints.equivalence import Fields, mixer_of, spelled_out
from triptych.models.checkpoints.families.decoder import USUAL_RULES, Decoder, LanguageModelOf
from triptych.models.checkpoints.families.qwen import EXPERT_FIELDS, EXPERT_LAYERS
from triptych.models.checkpoints.family import Packing, Rule
from triptych.models.checkpoints.heads import SCORE
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.rotary import PARTIAL_ROTARY
from triptych.models.checkpoints.rules import ATTENTION_BIAS, layer_types
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig
from triptych_specs.shapes import Shape

_TYPES = {"a": "full_attention", "d": "linear_attention"}
_SHARED_EXPERT = Rule(
    lambda x: {"d_shared_expert": x["shared_expert_intermediate_size"], "shared_expert_gate": True},
    lambda x: {"shared_expert_intermediate_size": x.d_shared_expert or x.d_expert or x.d_ff},
)


class Qwen35(Decoder):
    architecture, stem = "Qwen3_5ForCausalLM", "Qwen3_5Text"
    heads = SCORE
    defaults = Decoder.defaults | {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128),
        "linear_conv_kernel_dim": 4,
    }
    fixed = Decoder.fixed | {"attn_output_gate": True, "use_sliding_window": False}
    always = Decoder.always | {"qk_norm": True, "attention_gate": True}
    fields = Decoder.fields | {
        "delta_heads": "linear_num_value_heads",
        "delta_key_heads": "linear_num_key_heads",
        "delta_key_size": "linear_key_head_dim",
        "delta_value_size": "linear_value_head_dim",
        "delta_taps": "linear_conv_kernel_dim",
    }
    rules: tuple[Rule, ...] = (*USUAL_RULES, ATTENTION_BIAS, PARTIAL_ROTARY)
    names = {
        r"self_attention\.gate": "self_attention.query",
        r"delta\.(query|key|value)": "delta.in_proj_qkv",
        r"delta\.gate": "delta.in_proj_z",
        r"delta\.strength": "delta.in_proj_b",
        r"delta\.decay\.weight": "delta.in_proj_a.weight",
        r"delta\.decay\.bias": "delta.dt_bias",
        r"delta\.log_rate": "delta.A_log",
        r"delta\.convolution": "delta.conv1d",
        r"delta\.heads_norm": "delta.norm",
        r"delta\.output": "delta.out_proj",
        r"\.delta\.": ".linear_attn.",
        r"\.shared(\.|_gate)": r".shared_expert\1",
        **Decoder.names,
    }
    packings = (
        *Decoder.packings,
        Packing("q_proj", ("query", "gate"), lambda config: config.num_heads),
        Packing("in_proj_qkv", ("query", "key", "value")),
        Packing("in_proj_qkvz", ("query", "key", "value", "gate"), lambda x: x.delta_sizes[1]),
        Packing("in_proj_ba", ("strength", "decay"), lambda x: x.delta_sizes[1]),
    )
    less_one = r"(?<!heads_)norm\.weight$"

    def read(self, table: Table) -> Fields:
        def by_default(index: int) -> str:
            return "d" if (index + 1) % table["full_attention_interval"] else "a"

        return {"mixer_pattern": layer_types(table, {x: k for k, x in _TYPES.items()}, by_default)}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        letters = spelled_out(config)["mixer_pattern"]
        # transformers' cache needs a layer of attention.
        return {"layer_types": [_TYPES[x] for x in letters], "use_cache": "a" in letters}

    def stored_name(self, name: str) -> str:
        is_delta = mixer_of(name, self.config) == "d"
        return super().stored_name(
            re.sub(r"self_attention\.", "delta.", name) if is_delta else name
        )

    def locate(self, name: str, config: TransformerConfig, shapes: Mapping[str, Shape]) -> Location:
        location = super().locate(name, config, shapes)
        return replace(location, unit_axis=1) if ".convolution." in name else location


class Qwen35Moe(Qwen35):
    architecture, stem = "Qwen3_5MoeForCausalLM", "Qwen3_5MoeText"
    heads = {}
    defaults = Qwen35.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 512),
    }
    fixed = Qwen35.fixed | {"mlp_only_layers": [], "norm_topk_prob": True}
    fields = Qwen35.fields | {"d_ff": "moe_intermediate_size"} | EXPERT_FIELDS
    rules: tuple[Rule, ...] = (*Qwen35.rules, _SHARED_EXPERT)

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return super().write(config) | {
            "num_experts": config.num_experts or config.experts_per_token
        }


class Qwen3Next(Qwen35Moe):
    architecture, stem = "Qwen3NextForCausalLM", ""
    heads = Decoder.heads
    defaults = Qwen35Moe.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    fixed = Qwen35.fixed
    fields = Qwen35.fields | EXPERT_FIELDS | {"renormalize_experts": "norm_topk_prob"}
    rules = (*Qwen35Moe.rules, EXPERT_LAYERS)
    names = Qwen35.names | {r"in_proj_(qkv|z)\.": "in_proj_qkvz.", r"in_proj_[ab]\.": "in_proj_ba."}


class Qwen35WithImages(LanguageModelOf, Qwen35):
    pass


class Qwen35MoeWithImages(LanguageModelOf, Qwen35Moe):
    pass
