"""Task heads in a config.json, which names one only by transformers' class."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from triptych.models.checkpoints.equivalence import Fields
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

_CLASSES = {
    "sequence": "ForSequenceClassification",
    "tokens": "ForTokenClassification",
    "spans": "ForQuestionAnswering",
    "choices": "ForMultipleChoice",  # which we never run
}
_MOST_LABELS = 1_000_000


@dataclass(frozen=True)
class Head:
    labels: str  # the stored name of the map that gives the logits
    bias: bool = True
    pooler: str = ""  # and of the map before it, with its activation
    activation: str = "none"


USUAL_HEADS = {"tokens": Head("classifier"), "spans": Head("qa_outputs")}
SCORE = {"sequence": Head("score", bias=False)}  # a decoder's


def task_in(table: Table) -> str | None:
    return next((task for task, end in _CLASSES.items() if _class_in(table).endswith(end)), None)


def read_head(table: Table, heads: Mapping[str, Head], config: TransformerConfig) -> Fields:
    """The fields that change a `config` which was read with no regard to the class."""
    task = task_in(table)
    if task is None or task not in heads:
        lacks_output = task or re.search(r"(?<!Head)Model$", _class_in(table))
        is_untied = not config.has_encoder and not config.ties_output
        return {"task_head": "states"} if lacks_output and is_untied else {}
    head = heads[task]
    fields: Fields = {"task_head": task, "pooler": head.activation, "output_bias": head.bias}
    if task == "sequence" and not config.has_encoder:  # which reads the last token but padding
        pad_id = table.get("pad_token_id")
        fields["tgt_pad_id"] = pad_id if pad_id in range(config.vocab_size("decoder")) else None
    return fields if task == "spans" else fields | {"labels": _labels(table)}


def write_head(config: TransformerConfig, heads: Mapping[str, Head], stem: str) -> Table:
    """`stem` is what the names of the family's classes start with."""
    if config.task_head == "states" and not config.has_encoder:
        return {"architectures": [f"{stem}Model"], "tie_word_embeddings": False}
    if config.task_head not in heads:
        return {}
    table: Table = {"architectures": [stem + _CLASSES[config.task_head]]}
    if config.task_head == "sequence" and not config.has_encoder:
        table["pad_token_id"] = config.tgt_pad_id
    if config.task_head != "spans":
        table["id2label"] = {str(index): name for index, name in enumerate(config.labels)}
        table["label2id"] = {name: index for index, name in enumerate(config.labels)}
    return table


def _class_in(table: Table) -> str:
    return str((table.get("architectures") or [""])[0])


def _labels(table: Table) -> list[str]:
    names = {int(index): str(name) for index, name in (table.get("id2label") or {}).items()}
    count = min(table.get("num_labels") or len(names) or 2, _MOST_LABELS)
    return [names.get(index, f"LABEL_{index}") for index in range(count)]
