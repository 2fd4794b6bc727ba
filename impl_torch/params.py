"""Between PyTorch's parameters and the flat dict of weights that all three exchange."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, part_of
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weight, Weights, checked_weights


def load(model: nn.Module, config: TransformerConfig, weights: Mapping[str, Weight]) -> None:
    """Give the model a copy of each weight."""
    for name, weight in checked_weights(config, weights):
        module, attribute = locate(model, name)
        # nn.Linear keeps its matrix as (out, in).
        weight = weight.T if isinstance(module, nn.Linear) else weight
        kind = nn.Parameter if isinstance(getattr(module, attribute), nn.Parameter) else nn.Buffer
        setattr(module, attribute, kind(torch.from_numpy(weight.copy())))


def export(model: nn.Module, config: TransformerConfig) -> Weights:
    """A copy of each weight."""
    weights = {}
    for name in weight_shapes(config):
        module, attribute = locate(model, name)
        weight = getattr(module, attribute).numpy(force=True)
        weights[name] = (weight.T if isinstance(module, nn.Linear) else weight).copy()
    return weights


def count(model: nn.Module) -> ParameterCount:
    """The model's parameters by part. A shared one is listed once."""
    parts: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        parts[part_of(name.rpartition(".")[0])] += parameter.numel()
    return ParameterCount(**parts)


def locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a weight, and the attribute that it is under."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
