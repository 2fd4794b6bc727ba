"""Pegasus: Marian, with each norm before its sublayer and one more after each stack."""

from typing import TYPE_CHECKING, Any, ClassVar

from triptych.models.checkpoints.equivalence import sinusoids
from triptych.models.checkpoints.families.bart import Bart
from triptych.models.checkpoints.families.marian import Marian
from triptych.models.checkpoints.family import Table
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored


class Pegasus(Marian):
    architecture = "PegasusForConditionalGeneration"
    defaults: ClassVar[dict[str, Any]] = Bart.defaults | {
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
    }
    fixed: ClassVar[dict[str, Any]] = Marian.fixed | {
        "normalize_before": True,
        "add_final_layer_norm": True,
    }
    names: ClassVar[dict[str, str]] = {r"coder\.norm": "coder.layer_norm", **Bart.names}

    def read_config(self, table: Table) -> TransformerConfig:
        config = super().read_config({**table, "share_encoder_decoder_embeddings": True})
        return config.replace(norm_first=True, final_norm=True)

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        return Bart.write_config(config)

    def stand_ins(self) -> "dict[str, Stored]":
        table = sinusoids(self.config.max_len, self.config.d_model)
        return {f"{stack}.embed_positions.weight": table for stack in self.config.stacks}
