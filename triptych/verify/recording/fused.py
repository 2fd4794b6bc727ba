"""The steps inside fused operations, which the other side often spells out over several lines.

Without them, the first line of a hand-written norm would be blamed for a slip in its last.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import softmax

from triptych.models.running.backends import HostArray
from triptych.verify.recording.values import widened
from triptych.verify.user_models.arrays import Array, map_arrays, to_numpy

Steps = Iterator[HostArray]


def steps_of(
    steps: Callable[..., Steps] | None, result: Array, *args: object, **kwargs: object
) -> list[HostArray]:
    """They are computed beside the operation, and so cannot change its result."""
    if steps is None or 0 in result.shape:
        return []
    arrays, named = map_arrays(_on_host, ((result, *args), kwargs))
    with np.errstate(all="ignore"):
        return list(steps(*arrays, **named))


def _on_host(array: Array) -> HostArray:
    host = to_numpy(array)
    return host if host.dtype == bool else widened(host)


def _normalised(x: HostArray, axes: tuple[int, ...], eps: float) -> Steps:
    yield (mean := x.mean(axes, keepdims=True))
    yield mean**2
    yield (squares := x**2)
    yield squares.mean(axes, keepdims=True)
    yield (centred := x - mean)
    yield (squares := centred**2)
    yield from _standardised(centred, squares.mean(axes, keepdims=True), eps)


def _standardised(centred: HostArray, variance: HostArray, eps: float) -> Steps:
    yield from (variance, np.sqrt(variance), variance + eps)
    yield (deviation := np.sqrt(variance + eps))
    yield 1 / deviation
    yield centred / deviation


def _with_gain(steps: Steps, gain: HostArray | None) -> Steps:
    for step in steps:
        yield step
    if gain is not None:
        yield step * gain


def _layer_norm(
    _: HostArray, x: HostArray, shape: list[int], gain: HostArray | None, bias: object, eps: float
) -> Steps:
    return _with_gain(_normalised(x, tuple(range(-len(shape), 0)), eps), gain)


def _group_norm(_: HostArray, x: HostArray, *options: float) -> Steps:
    groups, eps = options[-2:]
    return _normalised(x.reshape(len(x), int(groups), -1), (2,), eps)


def _batch_norm(result: HostArray, x: HostArray, *options: Array) -> Steps:
    channels = (-1,) + (1,) * (x.ndim - 2)
    gain, _, mean, variance = (None if a is None else a.reshape(channels) for a in options[:4])
    training, _, eps = options[4:]
    if training:
        yield from _with_gain(_normalised(x, (0, *range(2, x.ndim)), eps), gain)
    else:
        yield x - mean
        yield from _with_gain(_standardised(x - mean, variance, eps), gain)  # type: ignore[arg-type]


def _mlx_layer_norm(
    _: HostArray, x: HostArray, weight: HostArray | None, bias: object, eps: float, **rest: object
) -> Steps:
    return _with_gain(_normalised(x, (-1,), eps), weight)


def _rms_norm(_: HostArray, x: HostArray, weight: object, eps: float, **rest: object) -> Steps:
    yield (squares := x**2)
    yield from _standardised(x, squares.mean(-1, keepdims=True), eps)


def _softmax(
    _: HostArray, x: HostArray, axis: int | None = None, *options: object, **rest: object
) -> Steps:
    yield (largest := x.max(axis, keepdims=True))
    yield (shifted := x - largest)
    yield (powers := np.exp(shifted))
    yield (total := powers.sum(axis, keepdims=True))
    yield np.log(total)


def _attention(
    result: HostArray,
    q: HostArray,
    k: HostArray,
    v: object,
    scale: float,
    mask: HostArray | str | None = None,
    window_size: int = -1,
    **rest: object,
) -> Steps:
    yield (scores := q @ k.repeat(q.shape[1] // k.shape[1], axis=1).mT)
    yield (scores := scores * scale)
    queries, keys = scores.shape[-2:]
    distances = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    if isinstance(mask, str):  # "causal"
        mask = distances >= 0
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if window_size > 0:
        scores = np.where(abs(distances) < window_size, scores, -np.inf)
    yield scores
    yield from _softmax(result, scores, -1)
    yield softmax(scores, -1)


def _before_bias(result: HostArray, bias: HostArray, *operands: object, **rest: object) -> Steps:
    yield result - bias


def _convolution(
    result: HostArray, x: object, kernel: object, bias: HostArray | None, *options: object
) -> Steps:
    if bias is not None:
        yield result - bias.reshape((-1,) + (1,) * (result.ndim - 2))


# Each takes the operation's result and then its arguments.
TORCH_STEPS: dict[str, Callable[..., Steps]] = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_log_softmax": _softmax,
    "addmm": _before_bias,
    "convolution": _convolution,
}
MLX_STEPS: dict[str, Callable[..., Steps]] = {
    "layer_norm": _mlx_layer_norm,
    "rms_norm": _rms_norm,
    "softmax": _softmax,
    "scaled_dot_product_attention": _attention,
    "addmm": _before_bias,
}
