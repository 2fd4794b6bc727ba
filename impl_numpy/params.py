"""Between the NumPy layers' arrays and the flat dict of weights that all three exchange."""

from collections import Counter
from collections.abc import Mapping

from numpy import ndarray

from impl_numpy.primitives import Module
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, part_of
from triptych_specs.shapes import weight_shapes
from triptych_specs.tracing import module_at
from triptych_specs.weights import Weight, Weights, checked_weights


def load(model: Module, config: TransformerConfig, weights: Mapping[str, Weight]) -> None:
    """Give the model a copy of each weight."""
    for name, weight in checked_weights(config, weights):
        module, attribute = locate(model, name)
        setattr(module, attribute, weight.copy())


def export(model: Module, config: TransformerConfig) -> Weights:
    """A copy of each weight."""
    weights = {}
    for name in weight_shapes(config):
        module, attribute = locate(model, name)
        weights[name] = getattr(module, attribute).copy()
    return weights


def count(model: Module) -> ParameterCount:
    """The model's parameters by part. A shared one is listed once."""
    first_paths: dict[Module, str] = {}
    for path, module in model.named_modules():
        first_paths.setdefault(module, path)
    parts: Counter[str] = Counter()
    for module, path in first_paths.items():
        arrays = (x for name, x in vars(module).items() if name not in module.buffers)
        parts[part_of(path)] += sum(x.size for x in arrays if isinstance(x, ndarray))
    return ParameterCount(**parts)


def locate(model: Module, name: str) -> tuple[Module, str]:
    """The module that holds a weight, and the attribute that it is under."""
    path, _, attribute = name.rpartition(".")
    return module_at(model, path), attribute
