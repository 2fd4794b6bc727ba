"""The delta rule a chunk of tokens at a time, in a few matrix products.

Within a chunk, what a token writes depends on what the earlier ones wrote. That is a triangular
system of equations, which is solved at once. Yang et al. (2024), "Parallelizing Linear Transformers
with the Delta Rule over Sequence Length".
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from impl_flax.modern.delta import Keys, Matrix, PerHead, Values, delta_rule

_CHUNK = 64
_FORGOTTEN = -40.0  # exp of less is nothing even in float64, and on its way to slow subnormals


def chunked_delta_rule(
    query: Keys, key: Keys, value: Values, decay: PerHead, strength: PerHead, matrix: Matrix
) -> tuple[Values, Matrix]:
    if query.shape[1] == 1:
        return delta_rule(query, key, value, decay, strength, matrix)
    inputs = [x.swapaxes(1, 2) for x in (query, key, value, decay[..., None], strength[..., None])]
    length, size = query.shape[1], min(query.shape[1], _CHUNK)
    spare = (0, 0), (0, 0), (0, -length % size), (0, 0)  # which neither fade the matrix nor write
    chunks = [
        jnp.moveaxis(jnp.pad(x, spare).reshape(*x.shape[:2], -1, size, x.shape[3]), 2, 0)
        for x in inputs
    ]
    with jax.default_matmul_precision("highest"):
        matrix, heads = jax.lax.scan(_read_chunk, matrix, chunks)
    heads = heads.transpose(1, 0, 3, 2, 4).reshape(len(value), -1, *value.shape[2:])
    return heads[:, :length], matrix


def _read_chunk(
    matrix: Matrix, chunk: Sequence[Float[Array, "batch heads chunk _width"]]
) -> tuple[Matrix, Float[Array, "batch heads chunk d_value"]]:
    query, key, value, decay, strength = chunk
    # What is left, at each token, of each earlier one and of the matrix. Each sum is taken on its
    # own, because the difference of two long ones would lose digits.
    square = jnp.broadcast_to(decay, (*decay.shape[:3], decay.shape[2]))
    left = jnp.tril(_fade(jnp.tril(square, -1).cumsum(axis=2)))
    left_of_matrix = _fade(decay.cumsum(axis=2))

    errors = strength * (value - left_of_matrix * (key @ matrix))
    overlaps = strength * left * (key @ key.mT)
    written = jax.scipy.linalg.solve_triangular(overlaps, errors, lower=True, unit_diagonal=True)
    results = left_of_matrix * (query @ matrix) + (left * (query @ key.mT)) @ written
    return left_of_matrix[:, :, -1:] * matrix + (key.mT * left[:, :, -1:]) @ written, results


def _fade(decay: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.exp(decay.clip(min=_FORGOTTEN)) * (decay > _FORGOTTEN)
