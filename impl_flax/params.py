"""Between Flax's parameters and the flat dict of weights that all three exchange."""

from collections import Counter
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx

from impl_flax.primitives import check_x64, named_modules
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, part_of
from triptych_specs.shapes import weight_shapes
from triptych_specs.tracing import module_at
from triptych_specs.weights import Weight, Weights, checked_weights

_WEIGHT_NAMES = ("kernel", "embedding", "scale", "weight")  # Flax's own three, and ours


def load(model: nnx.Module, config: TransformerConfig, weights: Mapping[str, Weight]) -> None:
    """Give the model a copy of each weight."""
    for name, weight in checked_weights(config, weights):
        check_x64(weight.dtype)
        module, attribute = locate(model, name)
        # JAX may adopt a NumPy buffer, or copy it later: it gets one that nobody else holds.
        kind = type(getattr(module, attribute))  # a parameter, or another variable
        setattr(module, attribute, kind(jnp.asarray(weight.copy())))
    # `shapes_only` left dropout's random streams abstract too.
    rngs = nnx.Rngs(dropout=0)
    for _, module in named_modules(model):
        if isinstance(module, nnx.Dropout):
            module.rngs = rngs.dropout.fork()


def export(model: nnx.Module, config: TransformerConfig) -> Weights:
    """A copy of each weight."""
    weights = {}
    for name in weight_shapes(config):
        module, attribute = locate(model, name)
        weights[name] = np.array(getattr(module, attribute).get_value())
    return weights


def count(model: nnx.Module) -> ParameterCount:
    """The model's parameters by part. A shared one is listed once."""
    parts: Counter[str] = Counter()
    # jax.tree.leaves(model) would list a shared table twice.
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        parts[part_of(".".join(map(str, path[:-1])))] += parameter.size
    return ParameterCount(**parts)


def locate(model: nnx.Module, name: str) -> tuple[nnx.Module, str]:
    """The module that holds a weight, and the attribute that it is under."""
    path, _, attribute = name.rpartition(".")
    module = module_at(model, path)
    if attribute == "weight":
        attribute = next(flax for flax in _WEIGHT_NAMES if hasattr(module, flax))
    return module, attribute
