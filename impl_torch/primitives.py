"""What PyTorch's own layers need, where their defaults do not suit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def unallocated() -> Iterator[None]:
    """Modules built in here get parameters that have shapes and no values."""
    with torch.device("meta"), _SkipInitializers():
        yield


def initialize(model: nn.Module) -> None:
    """Glorot matrices, zero biases, and tables that have unit variance once scaled."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            # PyTorch's default of 1, times sqrt(d_model), would drown the positions.
            nn.init.normal_(module.weight, std=module.embedding_dim**-0.5)
        elif isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


class _SkipInitializers(torch.overrides.TorchFunctionMode):
    """On the meta device they do nothing, except import the compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
