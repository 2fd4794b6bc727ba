"""What experiments and exercises share: a small random model in NumPy, and ways of measuring it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from impl_numpy import Transformer
from impl_numpy.primitives import Module, Values
from triptych.models.sources import load_config
from triptych_specs.weights import init_weights

Result = tuple[dict[str, Any], str]  # a table's columns, and what they show

WIDTH = 64
_SIZES = {"d_model": WIDTH, "num_heads": 8, "num_kv_heads": 8, "d_ff": 128, "num_decoder_layers": 1}
ONE_LAYER = load_config("modern", **_SIZES, src_vocab_size=100, tgt_vocab_size=100, src_pad_id=None)
TOKENS = np.random.default_rng(0).integers(100, size=(1, 256))


def noise(*shape: int, seed: int = 0) -> Values:
    return np.random.default_rng(seed).standard_normal(shape)


def size(x: Values) -> float:
    return float(np.sqrt(np.mean(x * x)))


def small(grown: tuple[str, ...] = (), by: float = 1, /, **fields: object) -> Transformer:
    """A Llama of one layer, but for `fields`. Weights whose names end as in `grown` are scaled."""
    config = ONE_LAYER.replace(**fields)
    weights = init_weights(config, dtype="float64").items()
    return Transformer.from_weights(config, {k: x * by ** k.endswith(grown) for k, x in weights})


def layer(**fields: object) -> Any:  # which parts it has depends on the fields
    return small(**fields).decoder.layers[0]


def weights_of(part: object) -> Any:
    """A module's weights, in dicts and lists that are nested as its own parts are."""
    if not isinstance(part, Module):
        return [*map(weights_of, part)] if isinstance(part, list) else part
    kinds = Module | list | np.ndarray
    held = {name: weights_of(x) for name, x in vars(part).items() if isinstance(x, kinds)}
    return held["weight"] if [*held] == ["weight"] else {k: x for k, x in held.items() if len(x)}


def traced(step: str, model: Transformer) -> Values:
    return model.trace(tgt=TOKENS[:, :32])[f"decoder.layers.0.{step}".rstrip(".")]


def moved(run: Callable[..., Values], position: int) -> Float[np.ndarray, " positions"]:
    """How far the result for each of six tokens moves when the one at `position` is replaced."""
    ids = TOKENS[:, :6]
    return abs(run(ids) - run(np.where(np.arange(6) == position, 0, ids)))[0].max(axis=-1)
