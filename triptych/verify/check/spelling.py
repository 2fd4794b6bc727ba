"""Numbers and settings as the messages write them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from triptych_specs.config import TransformerConfig

Settings = dict[str, Any]  # config fields, each with a type of its own


def figure(value: float, digits: int = 2) -> str:
    """3e-7, not 3e-07."""
    if value == math.inf:
        return "NaN or infinity"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def named(value: float, names: Mapping[float, str]) -> str:
    return names.get(value) or figure(value, 7)


def named_values(field: str) -> Sequence[bool | str]:
    """All that a config field can be, if that is a switch or a choice among names."""
    kind = TransformerConfig.model_fields[field].annotation
    return (True, False) if kind is bool else [x for x in get_args(kind) if isinstance(x, str)]


def set_options(settings: Mapping[str, object]) -> str:
    written = {k: figure(v, 7) if isinstance(v, float) else str(v) for k, v in settings.items()}
    return " ".join(f"--set {key}={value.lower()}" for key, value in written.items())


def keywords(settings: Mapping[str, object]) -> str:
    written = {k: figure(v, 7) if isinstance(v, float) else repr(v) for k, v in settings.items()}
    return ", ".join(f"{key}={value}" for key, value in written.items())
