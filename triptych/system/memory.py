"""Refusing work that would not fit in memory, before anything is allocated.

The estimates are in `triptych.models.costs.needs`.
"""

import psutil

from triptych.system import container
from triptych.system.terminal import format_bytes
from triptych_specs.errors import InputError

_SMALLER = "use a smaller model, batch or length (`triptych count` needs none)"


def require_memory(needed: int, advice: str = _SMALLER) -> None:
    """`needed` is in bytes, on top of what the process holds already."""
    in_machine, in_container = psutil.virtual_memory().available, container.memory_left()
    available = min(in_machine, in_container)
    if needed > available:
        where = " within the container's limit" if in_container < in_machine else ""
        raise InputError(
            f"this needs about {format_bytes(needed)} of memory, and {format_bytes(available)} is "
            f"available{where}: {advice}"
        )
