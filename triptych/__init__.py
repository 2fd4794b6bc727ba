"""One Transformer, written three times and proven to be the same: the tools that use all three."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triptych.benchmarking import bench
    from triptych.counting import count, count_all
    from triptych.course.exercises.folder import exercises
    from triptych.course.exercises.marking import mark
    from triptych.models.export import export
    from triptych.models.load import load
    from triptych.models.save import save
    from triptych.models.shrink import shrink
    from triptych.models.sources import load_config
    from triptych.page import report, report_diff, show
    from triptych.training import train
    from triptych.verify.check import assert_matches, check, check_module
    from triptych.verify.compare import compare
    from triptych.verify.diff import assert_same, capture, check_cache, diff
    from triptych_specs.config import TransformerConfig
    from triptych_specs.errors import InputError
    from triptych_specs.weights import init_weights

# Imported on first use, so that `triptych count` pays for nothing that it does not need.
_HOMES = {
    "InputError": "triptych_specs.errors",
    "TransformerConfig": "triptych_specs.config",
    "assert_matches": "triptych.verify.check",
    "assert_same": "triptych.verify.diff",
    "bench": "triptych.benchmarking",
    "capture": "triptych.verify.diff",
    "check": "triptych.verify.check",
    "check_cache": "triptych.verify.diff",
    "check_module": "triptych.verify.check",
    "compare": "triptych.verify.compare",
    "count": "triptych.counting",
    "count_all": "triptych.counting",
    "diff": "triptych.verify.diff",
    "exercises": "triptych.course.exercises.folder",
    "export": "triptych.models.export",
    "init_weights": "triptych_specs.weights",
    "load": "triptych.models.load",
    "load_config": "triptych.models.sources",
    "mark": "triptych.course.exercises.marking",
    "report": "triptych.page",
    "report_diff": "triptych.page",
    "save": "triptych.models.save",
    "show": "triptych.page",
    "shrink": "triptych.models.shrink",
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
    "count_all",
    "diff",
    "exercises",
    "export",
    "init_weights",
    "load",
    "load_config",
    "mark",
    "report",
    "report_diff",
    "save",
    "show",
    "shrink",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'triptych' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
