"""What PyTorch and Flax bring with them, and NumPy does not."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped
from numpy import ndarray
from scipy.special import erf, expit

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

Values = Float[ndarray, "*shape"]


def unset(*shape: int) -> Float[ndarray, "..."]:
    """A weight that is still to be loaded: it has a shape, takes no memory and reads as NaN."""
    return np.broadcast_to(np.float32(np.nan), shape)


def loaded(weight: Values) -> Values:
    """The weight, unless it is still `unset`."""
    if not any(weight.strides):
        raise InputError("this NumPy model has no weights: build it with Transformer.from_weights")
    return weight


def peek(ids: Shaped[ndarray, "..."]) -> Shaped[ndarray, "..."]:
    """The values for the input checks. NumPy always knows them."""
    return np.asarray(ids)


class Module:
    """An object whose array attributes are weights, and which may hold other modules."""

    __call__: Callable[..., Any]
    buffers: tuple[str, ...] = ()  # the weights that are not parameters

    def named_modules(self, path: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it. A shared one comes once under each of its paths."""
        yield path, self
        for attribute, value in vars(self).items():
            inner = f"{path}.{attribute}" if path else attribute
            if isinstance(value, Module):
                yield from value.named_modules(inner)
            elif isinstance(value, list):
                for index, module in enumerate(value):
                    yield from module.named_modules(f"{inner}.{index}")


Part = Callable[..., Module]  # makes a module from a config


class Table(Module):
    def __init__(self, rows: int, width: int) -> None:
        self.weight = unset(rows, width)


class Linear(Module):
    def __init__(self, d_in: int, d_out: int, bias: bool) -> None:
        self.weight = unset(d_in, d_out)
        self.bias = unset(d_out) if bias else None

    def __call__(self, x: Float[ndarray, "*rows d_in"]) -> Float[ndarray, "*rows d_out"]:
        y = x @ self.weight
        return y if self.bias is None else y + self.bias


class LayerNorm(Module):
    def __init__(self, config: TransformerConfig, width: int | None = None) -> None:
        self.weight = unset(width or config.d_model)
        self.bias = unset(len(self.weight)) if config.norm_bias else None
        self.eps = config.layer_norm_eps

    def __call__(self, x: Values) -> Values:
        y = x - x.mean(axis=-1, keepdims=True)
        variance = np.vecdot(y, y)[..., None] / x.shape[-1]  # divides by n, not n - 1
        y /= np.sqrt(variance + self.eps)
        y *= self.weight
        return y if self.bias is None else y + self.bias


def unchanged(x: Values) -> Values:
    return x


def relu(x: Values) -> Values:
    return np.maximum(x, 0)


def gelu(x: Values) -> Values:
    return x * (1 + erf(x / math.sqrt(2))) / 2


def gelu_tanh(x: Values) -> Values:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2


def silu(x: Values) -> Values:
    return x * (1 + np.tanh(x / 2)) / 2  # x * sigmoid(x), in a form that cannot overflow


def sigmoid(x: Values) -> Values:
    return expit(x)


def softplus(x: Values) -> Values:
    return np.logaddexp(x, 0)
