"""RoBERTa: BERT, with positions that count real tokens only and start after the pad id."""

from typing import Any, ClassVar

from triptych.models.checkpoints.families.bert import Bert
from triptych.models.checkpoints.family import Table
from triptych_specs.config import TransformerConfig


class Roberta(Bert):
    architecture = "RobertaModel"
    defaults: ClassVar[dict[str, Any]] = Bert.defaults | {"vocab_size": 50265, "pad_token_id": 1}
    prefix = r"roberta\."

    def read_config(self, table: Table) -> TransformerConfig:
        config, offset = super().read_config(table), table["pad_token_id"] + 1
        return config.replace(
            position_offset=offset, max_len=config.max_len - offset, positions_skip_padding=True
        )

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        pad_id = config.src_pad_id or 0
        return super().write_config(config) | {
            "pad_token_id": pad_id,
            "max_position_embeddings": pad_id + 1 + config.max_len,
        }


class XlmRoberta(Roberta):
    architecture = "XLMRobertaModel"
    defaults: ClassVar[dict[str, Any]] = Roberta.defaults | {"vocab_size": 30522}
