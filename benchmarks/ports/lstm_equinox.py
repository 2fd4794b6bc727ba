"""A bidirectional LSTM tagger in Equinox, scanned over time and mapped over the batch."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp


class Direction(eqx.Module):
    from_input: Any
    from_state: Any
    bias: Any

    def cell(self, state: Any, x: Any) -> Any:
        h, c = state
        gates = self.from_input @ x + self.from_state @ h + self.bias
        i, f, g, o = jnp.split(gates, 4)
        keep = jax.nn.sigmoid(f)
        write = jax.nn.sigmoid(i) * jnp.tanh(g)
        c = keep * c + write
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def __call__(self, xs: Any) -> Any:
        zeros = jnp.zeros(self.from_state.shape[1], xs.dtype)
        return jax.lax.scan(lambda state, x: self.cell(state, x), (zeros, zeros), xs)[1]


class Tagger(eqx.Module):
    table: eqx.nn.Embedding
    forwards: Direction
    backwards: Direction
    head: eqx.nn.Linear

    def sentence(self, ids: Any) -> Any:
        x = jax.vmap(self.table)(ids)
        left = self.forwards(x)
        right = self.backwards(x[::-1])[::-1]
        both = jnp.concatenate([left, right], axis=-1)
        return jax.vmap(self.head)(both)

    @eqx.filter_jit
    def __call__(self, ids: Any) -> Any:
        return jax.vmap(self.sentence)(ids)


def build(weights: dict[str, Any], dtype: str = "float32") -> eqx.Module:
    w = {name: jnp.asarray(array, dtype) for name, array in weights.items()}

    def direction(end: str) -> Direction:
        bias = w[f"lstm.bias_ih_{end}"] + w[f"lstm.bias_hh_{end}"]
        return Direction(w[f"lstm.weight_ih_{end}"], w[f"lstm.weight_hh_{end}"], bias)

    head = eqx.nn.Linear(24, 7, key=jax.random.key(0))
    head = eqx.tree_at(lambda m: (m.weight, m.bias), head, (w["head.weight"], w["head.bias"]))
    table = eqx.nn.Embedding(weight=w["table.weight"])
    return Tagger(table, direction("l0"), direction("l0_reverse"), head)
