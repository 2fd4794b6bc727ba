"""Modules flattened once. As arguments of a compiled call, Flax walks them in Python every time."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
from jax import Array


@jax.tree_util.register_dataclass
@dataclass
class Flat:
    leaves: list[Array]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, modules: Any) -> Self:
        return cls(*jax.tree.flatten(modules))

    def restored(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)
