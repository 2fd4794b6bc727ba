"""Pegasus: Marian, with each norm before its sublayer and one more after each stack."""

from typing import TYPE_CHECKING

from triptych.models.checkpoints.equivalence import Fields, sinusoids
from triptych.models.checkpoints.families.bart import Bart
from triptych.models.checkpoints.families.marian import Marian
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored


class Pegasus(Marian):
    architecture = "PegasusForConditionalGeneration"
    defaults = Bart.defaults | {
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
    }
    fixed = Marian.fixed | {
        "normalize_before": True,
        "add_final_layer_norm": True,
    }
    names = {r"coder\.norm": "coder.layer_norm", **Bart.names}
    always = Marian.always | {"norm_first": True, "final_norm": True}

    def read(self, table: Table) -> Fields:
        return super().read(table | {"share_encoder_decoder_embeddings": True})

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return Bart.write(config)

    def stand_ins(self) -> "dict[str, Stored]":
        table = sinusoids(self.config.max_len, self.config.d_model)
        return {f"{stack}.embed_positions.weight": table for stack in self.config.stacks}
