"""One Transformer, written three times and proven to be the same: the tools that use all three."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triptych.benchmarking import bench
    from triptych.checking import assert_matches, check, check_module
    from triptych.comparing import compare
    from triptych.counting import count
    from triptych.diffing import assert_same, capture, check_cache, diff
    from triptych.loading.exporting import export
    from triptych.loading.loaded import load
    from triptych.loading.saving import save
    from triptych.loading.sources import load_config
    from triptych.reporting import report, show
    from triptych.training import train
    from triptych_specs.config import TransformerConfig
    from triptych_specs.errors import InputError
    from triptych_specs.weights import init_weights

# Imported on first use, so that `triptych count` pays for nothing that it does not need.
_HOMES = {
    "InputError": "triptych_specs.errors",
    "TransformerConfig": "triptych_specs.config",
    "assert_matches": "triptych.checking",
    "assert_same": "triptych.diffing",
    "bench": "triptych.benchmarking",
    "capture": "triptych.diffing",
    "check": "triptych.checking",
    "check_cache": "triptych.diffing",
    "check_module": "triptych.checking",
    "compare": "triptych.comparing",
    "count": "triptych.counting",
    "diff": "triptych.diffing",
    "export": "triptych.loading.exporting",
    "init_weights": "triptych_specs.weights",
    "load": "triptych.loading.loaded",
    "load_config": "triptych.loading.sources",
    "report": "triptych.reporting",
    "save": "triptych.loading.saving",
    "show": "triptych.reporting",
    "train": "triptych.training",
}

__all__ = [
    "InputError",
    "TransformerConfig",
    "assert_matches",
    "assert_same",
    "bench",
    "capture",
    "check",
    "check_cache",
    "check_module",
    "compare",
    "count",
    "diff",
    "export",
    "init_weights",
    "load",
    "load_config",
    "report",
    "save",
    "show",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'triptych' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
