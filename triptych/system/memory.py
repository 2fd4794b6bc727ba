"""Refusing work that would not fit in memory, before anything is allocated."""

import psutil

from triptych.output.terminal import format_bytes
from triptych_specs.errors import InputError


def require_memory(needed: int) -> None:
    available = psutil.virtual_memory().available
    if needed > available:
        raise InputError(
            f"this needs about {format_bytes(needed)} of memory, and {format_bytes(available)} is "
            "available: use a smaller model, batch or length (`triptych count` needs none)"
        )
