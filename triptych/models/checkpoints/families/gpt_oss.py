"""gpt-oss: attention sinks, windows, and clamped experts that are stored in one tensor."""

from triptych.models.checkpoints.families.decoder import Decoder
from triptych.models.checkpoints.families.mistral import EXPERT_COUNTS, Mixtral
from triptych.models.checkpoints.family import Packing
from triptych.models.checkpoints.rotary import rotary
from triptych.models.checkpoints.rules import ATTENTION_BIAS, TIED, windows
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Decoder):
    architecture = "GptOssForCausalLM"
    defaults = Decoder.defaults | {
        "vocab_size": 201088,
        **dict.fromkeys(["hidden_size", "intermediate_size"], 2880),
        "num_hidden_layers": 36,
        **dict.fromkeys(["num_attention_heads", "head_dim"], 64),
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    }
    aliases = Mixtral.aliases
    fixed = Decoder.fixed | {"hidden_act": "silu"}
    always = Decoder.always | {
        **dict.fromkeys(["attention_sinks", "router_bias", "feed_forward_bias"], True),
        "activation": "silu",
    }
    fields = Decoder.fields | EXPERT_COUNTS
    fields |= {"gate_limit": "swiglu_limit", "gate_sharpness": "swiglu_alpha"}
    rules = (TIED, ATTENTION_BIAS, rotary(), windows(lambda table, index: index % 2 == 0))
    names = {
        r"kernel\.sinks\.weight": "sinks",
        **Decoder.stacked_names,
        **Decoder.names,
        r"\.router\.": ".router.",
    }
    packings = (Packing("gate_up_proj", ("gate", "hidden"), lambda x: x.d_expert or x.d_ff),)
    input_first = r"\.experts\."

    def read_config(self, table: Table) -> TransformerConfig:
        """Without a word on scaling, this family is scaled."""
        is_silent = table.get("rope_parameters") is None
        return super().read_config(table | {"rope_parameters": _YARN} if is_silent else table)

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        unscaled = {"rope_parameters": {"rope_type": "default"}}
        return Mixtral.write(config) | (unscaled if config.rotary_scaling == "none" else {})
