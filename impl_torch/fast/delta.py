"""The delta rule a chunk of tokens at a time, in a few matrix products.

Within a chunk, what a token writes depends on what the earlier ones wrote. That is a triangular
system of equations, which is solved at once. Yang et al. (2024), "Parallelizing Linear Transformers
with the Delta Rule over Sequence Length".
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from impl_torch.modern.delta import Keys, Matrix, PerHead, Values, delta_rule

_CHUNK = 64
_FORGOTTEN = -40.0  # exp of less is nothing even in float64, and on its way to slow subnormals


def chunked_delta_rule(
    query: Keys, key: Keys, value: Values, decay: PerHead, strength: PerHead, matrix: Matrix
) -> tuple[Values, Matrix]:
    if query.shape[1] == 1:
        return delta_rule(query, key, value, decay, strength, matrix)
    inputs = [x.swapaxes(1, 2) for x in (query, key, value, decay[..., None], strength[..., None])]
    heads = []
    for chunk in zip(*(x.split(_CHUNK, dim=2) for x in inputs), strict=True):
        matrix, results = _read_chunk(matrix, chunk)
        heads.append(results.swapaxes(1, 2))
    return torch.cat(heads, dim=1), matrix


def _read_chunk(
    matrix: Matrix, chunk: Sequence[Float[Tensor, "batch heads chunk _width"]]
) -> tuple[Matrix, Float[Tensor, "batch heads chunk d_value"]]:
    query, key, value, decay, strength = chunk
    # What is left, at each token, of each earlier one and of the matrix. Each sum is taken on its
    # own, because the difference of two long ones would lose digits.
    square = torch.broadcast_to(decay, (*decay.shape[:3], decay.shape[2]))
    left = torch.tril(_fade(torch.tril(square, -1).cumsum(dim=2)))
    left_of_matrix = _fade(decay.cumsum(dim=2))

    errors = strength * (value - left_of_matrix * (key @ matrix))
    overlaps = strength * left * (key @ key.mT)
    written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    results = left_of_matrix * (query @ matrix) + (left * (query @ key.mT)) @ written
    return left_of_matrix[:, :, -1:] * matrix + (key.mT * left[:, :, -1:]) @ written, results


def _fade(decay: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return torch.exp(decay.clamp(min=_FORGOTTEN)) * (decay > _FORGOTTEN)
