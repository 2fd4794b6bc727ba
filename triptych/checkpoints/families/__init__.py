"""The model families that can be read. A new one is a file here and a line below."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.families.bart import Bart
from triptych.checkpoints.families.bert import Bert
from triptych.checkpoints.families.gpt2 import Gpt2
from triptych.checkpoints.families.marian import Marian
from triptych.checkpoints.family import Family
from triptych.checkpoints.native import Native
from triptych_specs.errors import InputError

FAMILIES: dict[str, type[Family]] = {"bart": Bart, "bert": Bert, "gpt2": Gpt2, "marian": Marian}


def family_of(table: Mapping[str, Any]) -> Family:
    """The family that a config.json belongs to."""
    if "format_version" in table:
        return Native(table)
    if "model_type" not in table:
        raise InputError("config.json has neither model_type nor format_version")
    model_type = str(table["model_type"])
    if model_type not in FAMILIES:
        raise InputError(f"model_type {model_type!r} is not one of {', '.join(FAMILIES)}")
    return FAMILIES[model_type](table)
