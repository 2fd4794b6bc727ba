"""Phi-3 and Phi-4: the usual decoder with packed maps, and LongRoPE over part of each head."""

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.families.decoder import USUAL_RULES, Decoder
from triptych.models.checkpoints.family import Packing, unsupported
from triptych.models.checkpoints.rotary import rotary
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

_SCALINGS = {"default": "none", **dict.fromkeys(["longrope", "su", "yarn"], "long")}


class Phi3(Decoder):
    architecture = "Phi3ForCausalLM"
    came_with_code = True
    defaults = Decoder.defaults | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        **dict.fromkeys(["max_position_embeddings", "original_max_position_embeddings"], 4096),
        "rms_norm_eps": 1e-5,
        "resid_pdrop": 0.0,
        "sliding_window": None,
        "pad_token_id": 32000,
    }
    fixed = Decoder.fixed | {"attention_bias": False, "mlp_bias": False, "lm_head_bias": False}
    fields = Decoder.fields | {"window": "sliding_window", "dropout": "resid_pdrop"}
    rules = (*USUAL_RULES, rotary(fraction_key="partial_rotary_factor", scalings=_SCALINGS))
    names = Decoder.names | {r"\.[qkv]_proj": ".qkv_proj", r"\.(gate|up)_proj": ".gate_up_proj"}
    packings = (*Decoder.packings, Packing("qkv_proj", ("query", "key", "value")))

    def read(self, table: Table) -> Fields:
        # transformers counts the factors as if the heads divided the width.
        scaling = table.get("rope_scaling") or table.get("rope_parameters") or {}
        usual = table["hidden_size"] // table["num_attention_heads"]
        if "long_factor" in scaling and table["head_dim"] not in (None, usual):
            raise unsupported("head_dim", table["head_dim"])
        return {}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {"original_max_position_embeddings": config.original_len}
