"""Weights as the implementations exchange them: a flat dict of NumPy arrays, matrices (in, out)."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few, require_at_least
from triptych_specs.shapes import Shape, stored_weights, weight_shapes

Weight = Float[np.ndarray, "..."]
Weights = dict[str, Weight]

DTYPES = ("float32", "float64")


def check_dtype(dtype: object) -> str:
    """The name of a dtype that all three implementations compute in."""
    name = getattr(dtype, "__name__", str(dtype))
    if name not in DTYPES:
        raise InputError(f"dtype must be float32 or float64, not {name}")
    return name


def init_weights(config: TransformerConfig, seed: int = 0, dtype: str = "float32") -> Weights:
    """Seeded random weights, with the same values in either dtype.

    Biases and norms are random too, because zeros and ones hide mistakes.
    """
    return dict(RandomWeights(config, seed, dtype))


class RandomWeights(Mapping[str, Weight]):
    """Those of `init_weights`, each drawn when it is looked up, in any order."""

    def __init__(self, config: TransformerConfig, seed: int, dtype: str) -> None:
        self._dtype = check_dtype(dtype)
        require_at_least(0, seed=seed)
        self._stored, self._random = stored_weights(config), np.random.default_rng(seed)
        self._places = {name: place for place, name in enumerate(self._stored)}
        self._names = list(self._stored)
        # All come from one stream. This is its state before each weight, as far as it is known.
        self._states = [self._random.bit_generator.state]

    def __getitem__(self, name: str) -> Weight:
        place = self._places[name]
        while len(self._states) <= place:
            self._draw(len(self._states) - 1)
        weight, stored = self._draw(place), self._stored[name]
        weight *= stored.std or _usual_std(name, stored.shape)
        weight += stored.mean
        return weight.astype(self._dtype, copy=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _draw(self, place: int) -> Weight:
        self._random.bit_generator.state = self._states[place]
        shape = self._stored[self._names[place]].shape
        weight = self._random.standard_normal(shape, dtype=np.float32)
        self._states[place + 1 : place + 2] = [self._random.bit_generator.state]
        return weight


def _usual_std(name: str, shape: Shape) -> float:
    if len(shape) == 1:
        return 0.1
    if ".embedding." in name or ".relative_bias." in name:
        return 1 / math.sqrt(shape[1])
    return math.sqrt(2 / sum(shape))  # Glorot and Bengio (2010)


def checked_weights(
    config: TransformerConfig, weights: Mapping[str, Weight]
) -> Iterator[tuple[str, Weight]]:
    """Each weight, checked against the config.

    Each is looked up once, when its turn comes, so `weights` may read them from disk on demand.
    """
    shapes = weight_shapes(config)
    given = set(weights)
    missing = [name for name in shapes if name not in given]
    extra = sorted(given - set(shapes))
    problems = [f"missing weights: {first_few(missing)}"] if missing else []
    problems += [f"weights that the config has no place for: {first_few(extra)}"] if extra else []
    if problems:
        raise InputError("; ".join(problems))

    dtype = None
    for name, shape in shapes.items():
        weight = weights[name]
        if not isinstance(weight, np.ndarray):
            raise InputError(f"{name} must be a NumPy array, not {type(weight).__name__}")
        if weight.shape != shape:
            transposed = " (matrices are (in, out): transpose it)" * (weight.shape == shape[::-1])
            raise InputError(f"{name} has shape {weight.shape}, expected {shape}{transposed}")
        if str(weight.dtype) not in DTYPES:
            raise InputError(f"{name} is {weight.dtype}, but weights must be float32 or float64")
        dtype = dtype or str(weight.dtype)
        if weight.dtype != dtype:
            raise InputError(f"{name} is {weight.dtype}, but the weights before it are {dtype}")
        yield name, weight
