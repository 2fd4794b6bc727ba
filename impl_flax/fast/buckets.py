"""Rounding sizes up, so that JAX meets few shapes and compiles few times."""

import numpy as np
from jaxtyping import Shaped


def round_up(size: int, bits: int, step: int = 1) -> int:
    """The next multiple of `step`, a power of two, that has at most `bits` significant bits."""
    step = max(step, 1 << max(size.bit_length() - bits, 0))
    return max(-(-size // step), 1) * step


def grow(
    array: Shaped[np.ndarray, "..."], shape: tuple[int, ...], fill: int = 0
) -> Shaped[np.ndarray, "..."]:
    """The array in the corner of a larger one."""
    grown = np.full(shape, fill, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown
