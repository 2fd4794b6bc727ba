"""The cores that work may use, and what a measured figure was measured on."""

import contextlib
import importlib.metadata
import math
import os
import platform
from pathlib import Path

from triptych.system import container

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"  # unless it is "false", JAX takes 75% of a GPU
THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",
)
_PACKAGES = (
    "triptych",
    "torch",
    "jax",
    "flax",
    "numpy",
    "transformers",
    "ctranslate2",
    "llama_cpp_python",
)


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text(encoding="utf-8")
        lines = (line.partition(":") for line in text.splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
        if "model name" in facts:
            flags = facts.get("flags", "").split()
            notable = [f for f in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if f in flags]
            return facts["model name"] + (f" ({', '.join(notable)})" if notable else "")
    return platform.processor() or platform.machine()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def usable_cores() -> list[int]:
    """Those that this process may run on, and no more of them than a container's quota pays for."""
    cores = _visible_cores()
    return cores[: math.ceil(min(container.cpu_quota(), len(cores)))]


def thread_limits() -> dict[str, str]:
    """The variables that keep the libraries within a container's quota, which they do not see."""
    usable = len(usable_cores())
    return dict.fromkeys(THREAD_COUNTS, str(usable)) if usable < len(_visible_cores()) else {}


def _visible_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def describe_hardware(impl: str, device: str) -> str:
    """In one line, what a framework computes on."""
    if device == "cpu":
        return f"{cpu_name()}, {len(usable_cores())} cores"
    if impl == "torch":
        import torch

        return torch.cuda.get_device_name()
    import jax

    return jax.local_devices(backend=device)[0].device_kind
