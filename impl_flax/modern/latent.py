"""Latent attention: all the heads' keys and values are made from one short vector for each token.

Only that latent is cached. A rotation would not pass through the matrices that expand it, so the
position is carried by a further short key, which all the heads share.

DeepSeek-AI (2024), "DeepSeek-V2: A Strong, Economical, and Efficient Mixture-of-Experts Language
Model".
"""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer

from impl_flax.attention import split_heads
from impl_flax.cache import State
from impl_flax.layers import States
from impl_flax.masks import Mask
from impl_flax.modern.kernel import Kernel
from impl_flax.modern.norms import RMSNorm
from impl_flax.modern.rotary import Rotary
from impl_flax.primitives import HIGHEST, Linear, unchanged
from triptych_specs.config import TransformerConfig


class Expansion(nnx.Module):
    """A matrix for each head, from the latent to that head's key or value."""

    def __init__(self, d_latent: int, num_heads: int, d_head: int, *, rngs: nnx.Rngs) -> None:
        self.shape, shape = (d_latent, num_heads, d_head), (d_latent, num_heads * d_head)
        initialize = nnx.initializers.xavier_uniform()
        self.weight = nnx.Param(initialize(rngs.params(), shape, jnp.float32))

    def __call__(
        self, latent: Float[Array, "batch len #heads d_latent"]
    ) -> Float[Array, "batch len heads d_head"]:
        matrices = self.weight[...].reshape(self.shape)
        return jnp.einsum("blhr,rhd->blhd", latent, matrices, precision=HIGHEST)

    def transposed(
        self, x: Float[Array, "batch len heads d_head"]
    ) -> Float[Array, "batch len heads d_latent"]:
        matrices = self.weight[...].reshape(self.shape)
        return jnp.einsum("blhd,rhd->blhr", x, matrices, precision=HIGHEST)


class LatentAttention(nnx.Module):
    """With c = norm(x W_latent): K = [c W_K, rotate(x W_shared)], and V = c W_V."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, heads, bias = config.d_model, config.num_heads, config.attention_bias
        d_latent, narrow = config.d_latent or 0, config.d_query_latent
        d_value = config.value_head_size or config.d_head
        eps = config.latent_norm_eps or config.layer_norm_eps
        self.d_head, self.d_query = config.d_head, config.d_head + config.d_shared_key
        self.query_latent = (
            Linear(d_model, narrow, use_bias=bias, rngs=rngs) if narrow else unchanged
        )
        self.query_latent_norm = RMSNorm(narrow, eps) if narrow else unchanged
        self.query = Linear(narrow or d_model, heads * self.d_query, use_bias=False, rngs=rngs)
        self.latent = Linear(d_model, d_latent, use_bias=bias, rngs=rngs)
        self.latent_norm = RMSNorm(d_latent, eps)
        self.shared_key = Linear(d_model, config.d_shared_key, use_bias=bias, rngs=rngs)
        self.key = Expansion(d_latent, heads, config.d_head, rngs=rngs)
        self.value = Expansion(d_latent, heads, d_value, rngs=rngs)
        self.output = Linear(
            heads * d_value, d_model, use_bias=config.biases_attention_output, rngs=rngs
        )
        self.rotary = Rotary(config) if config.d_rotary else None
        self.kernel = Kernel(config, config.attention_scale or 1 / math.sqrt(self.d_query))

    def __call__(
        self,
        x: States,
        source: States,
        mask: Mask,
        positions: Integer[Array, "#batch len"],
        cache: State | None = None,
    ) -> States:
        query = self.query_latent_norm(self.query_latent(x))
        latent = self.latent_norm(self.latent(source))[:, :, None]
        shared_key = self.shared_key(source)[:, :, None]
        query = split_heads(self.query(query), self.d_query)
        query, shared_query = query[..., : self.d_head], query[..., self.d_head :]
        if self.rotary is not None:
            shared_query = self.rotary(shared_query, positions)
            shared_key = self.rotary(shared_key, positions)

        if cache is None:  # the plain form: every head gets its own keys and values
            shared_key = jnp.broadcast_to(shared_key, shared_query.shape)
            query, key = join(query, shared_query), join(self.key(latent), shared_key)
            heads, _ = self.kernel(query, key, self.value(latent), mask, positions, positions)
        else:  # the absorbed form: q · (c W_K) = (q W_K^T) · c, and Σ w (c W_V) = (Σ w c) W_V
            query = join(self.key.transposed(query), shared_query)
            (kept,) = cache.extend(join(latent, shared_key))
            mask, key_positions = cache.columns(mask)
            mixed, _ = self.kernel(query, kept, kept, mask, positions, key_positions)
            heads = self.value(mixed[..., : latent.shape[-1]])
        return self.output(heads.reshape(*x.shape[:2], -1))


def join(
    own: Float[Array, "*rows d_own"], shared: Float[Array, "*rows d_shared"]
) -> Float[Array, "*rows width"]:
    return jnp.concatenate([own, shared], axis=-1)
