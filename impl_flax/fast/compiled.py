"""Modules that run under `jit`. Equal structures share one compilation, as a stack's layers do."""

from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
from flax import nnx
from jax import Array

from impl_flax.cache import NO_CACHE, LayerCache
from impl_flax.layers import States


@jax.tree_util.register_dataclass
@dataclass
class Compiled:
    """A module, flattened once: as an argument, Flax would walk it in Python on every call."""

    leaves: list[Array]
    structure: Any = field(metadata={"static": True})

    @jax.jit
    def __call__(self, *arguments: Any, **keywords: Any) -> Array:
        return self.module()(*arguments, **keywords)

    def module(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


@jax.tree_util.register_dataclass
@dataclass
class CompiledLayer:
    """A layer's states go into its compiled call as arguments, and come out as results."""

    layer: Compiled

    def __call__(self, *arguments: Any) -> States:
        *others, cache = arguments
        if not isinstance(cache, LayerCache) or cache is NO_CACHE:
            return self.layer(*arguments)
        states = [state for state in cache if state is not None]
        arrays = [state.arrays for state in states]
        for state in states:
            state.arrays = []
        x, arrays = _call_with_cache(self.layer, arrays, cache, *others)
        for state, updated in zip(states, arrays, strict=True):
            state.arrays = updated
        return x


def compiled(module: Any) -> Any:
    """The module as a `Compiled`, unless it is one already, or is None."""
    if module is None or isinstance(module, Compiled):
        return module
    leaves, structure = jax.tree.flatten(module)
    return Compiled(leaves, _first_equal(structure))


def compile_stack(stack: Any) -> None:
    """Compile each part of a stack on its own, because all of it at once would take long."""
    stack.layers = nnx.data([CompiledLayer(compiled(layer)) for layer in stack.layers])
    stack.embedding = nnx.data(compiled(stack.embedding))
    stack.norm = nnx.data(compiled(stack.norm))


@partial(jax.jit, donate_argnums=1)  # the arrays come apart, so that XLA may write them in place
def _call_with_cache(
    layer: Compiled, arrays: list[list[Array]], cache: LayerCache, *arguments: Any
) -> tuple[States, list[list[Array]]]:
    states = [state for state in cache if state is not None]
    for state, held in zip(states, arrays, strict=True):
        state.arrays = held
    return layer.module()(*arguments, cache), [state.arrays for state in states]


@lru_cache(maxsize=256)
def _first_equal(structure: Any) -> Any:
    """`jit` compares structures on every call, which is quick only if they are one object."""
    return structure
