"""One Transformer, written three times and proven to be the same: the tools that use all three."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shared.config import TransformerConfig
    from shared.errors import InputError
    from shared.weights import init_weights
    from triptych.benchmarking import bench
    from triptych.checking import assert_matches, check, check_module
    from triptych.comparing import compare
    from triptych.counting import count
    from triptych.loading import load, save
    from triptych.reporting import report, show
    from triptych.sources import load_config
    from triptych.training import train

# Imported on first use, so that `triptych count` pays for nothing that it does not need.
_HOMES = {
    "InputError": "shared.errors",
    "TransformerConfig": "shared.config",
    "assert_matches": "triptych.checking",
    "bench": "triptych.benchmarking",
    "check": "triptych.checking",
    "check_module": "triptych.checking",
    "compare": "triptych.comparing",
    "count": "triptych.counting",
    "init_weights": "shared.weights",
    "load": "triptych.loading",
    "load_config": "triptych.sources",
    "report": "triptych.reporting",
    "save": "triptych.loading",
    "show": "triptych.reporting",
    "train": "triptych.training",
}

__all__ = [
    "InputError",
    "TransformerConfig",
    "assert_matches",
    "bench",
    "check",
    "check_module",
    "compare",
    "count",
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
