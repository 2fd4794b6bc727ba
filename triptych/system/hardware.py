"""What a measured figure was measured on."""

import contextlib
import importlib.metadata
import os
import platform
from pathlib import Path

_PACKAGES = ("triptych", "torch", "jax", "flax", "numpy", "transformers", "ctranslate2")


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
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
