"""Between PyTorch's parameters and the flat dict of weights that all three exchange."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shared.config import TransformerConfig
from shared.counts import ParameterCount, part_of
from shared.shapes import weight_shapes
from shared.weights import Weight, Weights, checked_weights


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


def load(model: nn.Module, config: TransformerConfig, weights: Mapping[str, Weight]) -> None:
    """Give the model a copy of each weight."""
    for name, weight in checked_weights(config, weights):
        module, attribute = _locate(model, name)
        # nn.Linear keeps its matrix as (out, in).
        weight = weight.T if isinstance(module, nn.Linear) else weight
        setattr(module, attribute, nn.Parameter(torch.from_numpy(weight.copy())))


def export(model: nn.Module, config: TransformerConfig) -> Weights:
    """A copy of each weight."""
    weights = {}
    for name in weight_shapes(config):
        module, attribute = _locate(model, name)
        weight = getattr(module, attribute).numpy(force=True)
        weights[name] = (weight.T if isinstance(module, nn.Linear) else weight).copy()
    return weights


def count(model: nn.Module) -> ParameterCount:
    """The model's parameters by part. A shared one is listed once."""
    parts: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        parts[part_of(name.rpartition(".")[0])] += parameter.numel()
    return ParameterCount(**parts)


class _SkipInitializers(torch.overrides.TorchFunctionMode):
    """On the meta device they do nothing, except import the compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
