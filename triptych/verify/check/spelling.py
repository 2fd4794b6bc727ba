"""Numbers and settings as the messages write them."""

import math
from collections.abc import Mapping
from typing import Any


def figure(value: float, digits: int = 2) -> str:
    """3e-7, not 3e-07."""
    if value == math.inf:
        return "NaN or infinity"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def named(value: float, names: Mapping[float, str]) -> str:
    return names.get(value) or figure(value, 7)


def set_options(settings: Mapping[str, Any]) -> str:
    written = {k: figure(v, 7) if isinstance(v, float) else str(v) for k, v in settings.items()}
    return " ".join(f"--set {key}={value.lower()}" for key, value in written.items())


def keywords(settings: Mapping[str, Any]) -> str:
    written = {k: figure(v, 7) if isinstance(v, float) else repr(v) for k, v in settings.items()}
    return ", ".join(f"{key}={value}" for key, value in written.items())
