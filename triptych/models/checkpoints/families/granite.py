"""Granite: Llama with four multipliers. Of Granite 4, the models with no Mamba and no experts."""

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.families.decoder import Decoder
from triptych.models.checkpoints.families.llama import Llama
from triptych.models.checkpoints.family import Packing, Rule, unsupported
from triptych.models.checkpoints.rules import layer_types
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention_scale": "attention_multiplier",
}
_DIVISOR = Rule(
    lambda table: {"logit_scale": 1 / table["logits_scaling"]},
    lambda config: {"logits_scaling": 1 / config.logit_scale},
)


class Granite(Decoder):
    architecture = "GraniteForCausalLM"
    heads = {}
    defaults = Decoder.defaults | dict.fromkeys([*_MULTIPLIERS.values(), "logits_scaling"], 1.0)
    fields = Llama.fields | _MULTIPLIERS
    rules = (*Llama.rules, _DIVISOR)


class Granite4(Granite):
    architecture = "GraniteMoeHybridForCausalLM"
    defaults = Granite.defaults | {"shared_intermediate_size": 1024, "num_local_experts": 8}
    aliases = {"layers_block_type": "layer_types"}
    fixed = Decoder.fixed | {"num_local_experts": 0, "normalization_function": "rmsnorm"}
    fields = Decoder.fields | _MULTIPLIERS | {"d_ff": "shared_intermediate_size"}
    names = Decoder.names | {
        r"mlp\.(gate|up)_proj": "shared_mlp.input_linear",
        r"mlp\.down_proj": "shared_mlp.output_linear",
    }
    packings = (Packing("input_linear", ("gate", "hidden")),)

    def read(self, table: Table) -> Fields:
        if layer_types(table, {"attention": "a", "full_attention": "a"}, lambda _: "mamba") != "a":
            raise unsupported("layer_types", None)
        return {} if table.get("position_embedding_type") == "rope" else {"positions": "none"}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {
            "layer_types": ["attention"] * config.num_decoder_layers,
            "position_embedding_type": "rope" if config.d_rotary else "nope",
            "num_local_experts": 0,
            "mamba_n_heads": 1,  # which must divide the width, though no layer has them
        }
