"""Attention's kernel for Flax's trainer, with a backward pass that goes over the scores once."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from impl_flax.attention import Kernel, PerKey, PerQuery
from impl_flax.masks import Mask
from impl_flax.primitives import HIGHEST
from triptych_specs.config import TransformerConfig

_einsum = partial(jnp.einsum, precision=HIGHEST)


class FusedKernel(Kernel):
    """For a model that does not adjust its scores."""

    def __init__(self, config: TransformerConfig) -> None:
        self.scale = config.attention_scale or 1 / math.sqrt(config.d_head)
        self.group = config.num_heads // config.kv_heads

    def __call__(
        self, query: PerQuery, key: PerKey, value: PerKey, mask: Mask, *positions: Any
    ) -> tuple[PerQuery, None]:
        key, value = (x.repeat(self.group, axis=2).swapaxes(1, 2) for x in (key, value))
        return _attention((query * self.scale).swapaxes(1, 2), key, value, mask).swapaxes(
            1, 2
        ), None


@jax.custom_vjp
def _attention(query: Array, key: Array, value: Array, mask: Mask) -> Array:
    return _attention_forward(query, key, value, mask)[0]


def _attention_forward(query: Array, key: Array, value: Array, mask: Mask) -> tuple[Array, Any]:
    # Only padding can be left without a visible key, and what it gets reaches no loss.
    scores = jnp.where(mask, jnp.finfo(query.dtype).min, _einsum("bhqd,bhkd->bhqk", query, key))
    weights = jax.nn.softmax(scores, axis=-1)
    heads = _einsum("bhqk,bhkd->bhqd", weights, value)
    return heads, (query, key, value, weights, heads)


def _attention_backward(saved: Any, of_heads: Array) -> tuple[Array, Array, Array, None]:
    query, key, value, weights, heads = saved
    of_weights = _einsum("bhqd,bhkd->bhqk", of_heads, value)
    of_scores = weights * (of_weights - (of_heads * heads).sum(axis=-1, keepdims=True))
    of_query = _einsum("bhqk,bhkd->bhqd", of_scores, key)
    of_key = _einsum("bhqk,bhqd->bhkd", of_scores, query)
    return of_query, of_key, _einsum("bhqk,bhqd->bhkd", weights, of_heads), None


_attention.defvjp(_attention_forward, _attention_backward)
