"""The delta rule a chunk of tokens at a time, in a few matrix products.

Within a chunk, what a token writes depends on what the earlier ones wrote. That is a triangular
system of equations, which is solved at once. Yang et al. (2024), "Parallelizing Linear Transformers
with the Delta Rule over Sequence Length".
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from impl_numpy.modern.delta import Keys, Matrix, PerHead, Values, delta_rule

_CHUNK = 64
_FORGOTTEN = -40.0  # exp of less is nothing even in float64, and on its way to slow subnormals


def chunked_delta_rule(
    query: Keys, key: Keys, value: Values, decay: PerHead, strength: PerHead, matrix: Matrix
) -> tuple[Values, Matrix]:
    if query.shape[1] == 1:
        return delta_rule(query, key, value, decay, strength, matrix)
    inputs = [x.swapaxes(1, 2) for x in (query, key, value, decay[..., None], strength[..., None])]
    heads = []
    for start in range(0, query.shape[1], _CHUNK):
        matrix, results = _read_chunk(matrix, [x[:, :, start : start + _CHUNK] for x in inputs])
        heads.append(results.swapaxes(1, 2))
    return np.concatenate(heads, axis=1), matrix


def _read_chunk(
    matrix: Matrix, chunk: Sequence[Float[ndarray, "batch heads chunk _width"]]
) -> tuple[Matrix, Float[ndarray, "batch heads chunk d_value"]]:
    query, key, value, decay, strength = chunk
    # What is left, at each token, of each earlier one and of the matrix. Each sum is taken on its
    # own, because the difference of two long ones would lose digits.
    square = np.broadcast_to(decay, (*decay.shape[:3], decay.shape[2]))
    left = np.tril(_fade(np.tril(square, -1).cumsum(axis=2)))
    left_of_matrix = _fade(decay.cumsum(axis=2))

    errors = strength * (value - left_of_matrix * (key @ matrix))
    overlaps = strength * left * (key @ key.mT)
    written = np.linalg.inv(np.tril(overlaps, -1) + np.eye(key.shape[2], dtype=key.dtype)) @ errors
    results = left_of_matrix * (query @ matrix) + (left * (query @ key.mT)) @ written
    return left_of_matrix[:, :, -1:] * matrix + (key.mT * left[:, :, -1:]) @ written, results


def _fade(decay: Float[ndarray, "*shape"]) -> Float[ndarray, "*shape"]:
    return np.exp(decay.clip(min=_FORGOTTEN)) * (decay > _FORGOTTEN)
