"""Modules that run under `jit`. Equal structures share one compilation, as a stack's layers do."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
from jax import Array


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


def compiled(module: Any) -> Any:
    """The module as a `Compiled`, unless it is one already, or is None."""
    if module is None or isinstance(module, Compiled):
        return module
    leaves, structure = jax.tree.flatten(module)
    return Compiled(leaves, _first_equal(structure))


@lru_cache(maxsize=256)
def _first_equal(structure: Any) -> Any:
    """`jit` compares structures on every call, which is quick only if they are one object."""
    return structure
