"""One Transformer, written three times and proven to be the same: the tools that use all three."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shared.config import TransformerConfig
    from shared.errors import InputError
    from shared.weights import init_weights

# Imported on first use, so that `triptych count` pays for nothing that it does not need.
_HOMES = {
    "InputError": "shared.errors",
    "TransformerConfig": "shared.config",
    "init_weights": "shared.weights",
}

__all__ = [
    "InputError",
    "TransformerConfig",
    "init_weights",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'triptych' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
