"""RoBERTa: BERT, with positions that count real tokens only and start after the pad id."""

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.families.bert import Bert
from triptych.models.checkpoints.heads import Head
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig


class Roberta(Bert):
    architecture = "RobertaModel"
    heads = Bert.heads | {"sequence": Head("classifier.out_proj", True, "classifier.dense", "tanh")}
    defaults = Bert.defaults | {"vocab_size": 50265, "pad_token_id": 1}
    prefix = "roberta."

    def read(self, table: Table) -> Fields:
        offset = table["pad_token_id"] + 1
        return {
            "position_offset": offset,
            "max_len": table["max_position_embeddings"] - offset,
            "positions_skip_padding": True,
        }

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        pad_id = config.src_pad_id or 0
        return super().write(config) | {
            "pad_token_id": pad_id,
            "max_position_embeddings": pad_id + 1 + config.max_len,
        }


class XlmRoberta(Roberta):
    architecture = "XLMRobertaModel"
    defaults = Roberta.defaults | {"vocab_size": 30522}
