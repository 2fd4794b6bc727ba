"""Settings that make training faster, and that last as long as the process does.

They are for a process that does nothing else: the command line's, or a benchmark's. `train`, as a
function in somebody's program, applies neither.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from triptych.system.hardware import usable_cores

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_MEBIBYTE = 2**20


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Stop glibc from handing large blocks back to the kernel. Elsewhere this does nothing.

    XLA allocates all of a step's scratch space anew each time, and the kernel then clears every
    page again. Enter this before the framework starts its threads: each would get an arena of its
    own, and those cannot hold a large block. The limit of one arena is the part that stays.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc's default, and the two thresholds that it settles on by itself in such a process.
        mallopt(_MMAP_MAX, 65536)
        mallopt(_MMAP_THRESHOLD, 32 * _MEBIBYTE)
        mallopt(_TRIM_THRESHOLD, 64 * _MEBIBYTE)


def halve_the_cpu(impl: str, device: str) -> None:
    """Have JAX see two CPU devices, so that a Flax `Trainer` gives each half of a batch.

    XLA shares small operations out between cores badly, and whole steps well. This does nothing if
    JAX has started, or has been given a number of devices.
    """
    if (impl, device) != ("flax", "cpu") or len(usable_cores()) < 2:
        return
    import jax

    is_set = jax.config.values["jax_num_cpu_devices"] > 0
    if not is_set and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", 2)
