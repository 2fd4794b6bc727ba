"""What has changed since 2017: parts that take the place of the paper's, each with its source.

The functions at the end choose among them. For the paper's config they choose the paper's parts.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Integer

from impl_flax.attention import (
    Kernel,
    MultiHeadAttention,
    PerKey,
    PerQuery,
    Scores,
    masked_softmax,
)
from impl_flax.layers import FeedForward, States
from impl_flax.masks import Mask
from impl_flax.primitives import HIGHEST, LayerNorm, Linear, Part, exact_angles
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import Layer, Rotation, describe_layers

Waves = Float[Array, "#batch len 1 turned"]


class RMSNorm(nnx.Module):
    """RMSNorm(x) = x / sqrt(mean(x²) + eps) * gain: no centring, and no bias.

    Zhang and Sennrich (2019), "Root Mean Square Layer Normalization".
    """

    def __init__(self, config: TransformerConfig, width: int, *, rngs: nnx.Rngs) -> None:
        self.eps = config.layer_norm_eps
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        mean_square = jnp.square(x).mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.eps) * self.scale[...]


def rotary_frequencies(rotation: Rotation) -> Float[np.ndarray, " pairs"]:
    """Pair i turns by base^(-2i / width) radians for each position.

    To stretch the context, linear scaling slows every pair down (Chen et al., 2023, "Extending
    Context Window of Large Language Models via Positional Interpolation"). Llama 3 and YaRN (Peng
    et al., 2023) slow down the slow pairs alone, and blend those in between.
    """
    pair = np.arange(rotation.width // 2, dtype=np.float64)
    frequencies = rotation.base ** (-2 * pair / rotation.width)
    slow, fast = rotation.slow_turns, rotation.fast_turns
    match rotation.scaling:
        case "none":
            return frequencies
        case "linear":
            return frequencies / rotation.factor
        case "llama3":  # blends by the turns that a pair makes over the original context
            turns = frequencies * rotation.original_len / math.tau
            slowed = ((fast - turns) / (fast - slow)).clip(0, 1)
        case "yarn":  # blends by the index of the pair
            first, last = yarn_pairs(rotation)
            slowed = ((pair - first) / (last - first or 0.001)).clip(0, 1)
    return frequencies * (1 - slowed + slowed / rotation.factor)


def yarn_pairs(rotation: Rotation) -> tuple[float, float]:
    """The pairs that make `fast_turns` and `slow_turns` turns over the original context."""
    first, last = (
        rotation.width / 2 * math.log(rotation.original_len / (math.tau * turns), rotation.base)
        for turns in (rotation.fast_turns, rotation.slow_turns)
    )
    if rotation.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, rotation.width - 1)


class Rotary(nnx.Module):
    """Turns each pair (a, b) of a head into (a cos θ - b sin θ, a sin θ + b cos θ).

    θ is position times frequency, so a query's product with a key depends on their distance alone.
    Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
    """

    def __init__(self, config: TransformerConfig, rotation: Rotation) -> None:
        self.rotation, self.max_len = rotation, config.max_len
        # YaRN also sharpens the softmax, which a longer context flattens.
        stretch = max(rotation.factor, 1) if rotation.scaling == "yarn" else 1
        self.magnitude = rotation.magnitude or 1 + 0.1 * math.log(stretch)

    def __call__(
        self, query: PerQuery, key: PerKey, positions: Integer[Array, "#batch queries"]
    ) -> tuple[PerQuery, PerKey]:
        cos, sin = self.waves(positions, query.dtype)
        return self.rotate(query, cos, sin), self.rotate(key, cos, sin)

    def waves(
        self, positions: Integer[Array, "#batch len"], dtype: np.dtype
    ) -> tuple[Waves, Waves]:
        """Each dimension's factor on itself, cos θ, and on its partner, -sin θ or sin θ."""
        # In float64, because a float32 angle is off by up to 0.004 at position 100,000.
        angles = exact_angles(positions, rotary_frequencies(self.rotation), self.max_len)[
            :, :, None
        ]
        cos, sin = (self.magnitude * wave(angles) for wave in (jnp.cos, jnp.sin))
        axis, shape = -2 if self.rotation.halves else -1, (*angles.shape[:3], -1)
        own, partners = jnp.stack([cos, cos], axis), jnp.stack([-sin, sin], axis)
        return own.reshape(shape).astype(dtype), partners.reshape(shape).astype(dtype)

    def rotate(
        self, x: Float[Array, "batch len heads d_head"], cos: Waves, sin: Waves
    ) -> Float[Array, "batch len heads d_head"]:
        width = self.rotation.width
        if width < x.shape[-1]:  # the rest of the head is not turned
            return jnp.concatenate([self.rotate(x[..., :width], cos, sin), x[..., width:]], axis=-1)
        if self.rotation.halves:
            partners = jnp.roll(x, width // 2, axis=-1)
        else:
            partners = x.reshape(*x.shape[:3], -1, 2)[..., ::-1].reshape(x.shape)
        return x * cos + partners * sin


class RelativeBias(nnx.Module):
    """A learned number for each head and distance, added to the score.

    Short distances have a bucket each, and longer ones share buckets of growing width. An encoder
    keeps half of the buckets for the keys that come after the query. Raffel et al. (2020),
    "Exploring the Limits of Transfer Learning with a Unified Text-to-Text Transformer" (T5).
    """

    def __init__(self, config: TransformerConfig, stack: Stack) -> None:
        self.looks_ahead = stack == "encoder"
        self.buckets = config.relative_buckets // (2 if self.looks_ahead else 1)
        self.max_distance = config.relative_max_distance
        shape = config.relative_buckets, config.num_heads
        self.embedding = nnx.Param(jnp.zeros(shape, jnp.float32))

    def __call__(
        self, distances: Integer[Array, "batch queries keys"]
    ) -> Float[Array, "batch heads queries keys"]:
        """`distances` is the query's position less the key's."""
        behind = jnp.abs(distances) if self.looks_ahead else distances.clip(min=0)
        starts = jnp.array(self.bucket_starts())
        bucket = jnp.searchsorted(starts, behind, side="right", method="compare_all")
        if self.looks_ahead:
            bucket = bucket + self.buckets * (distances < 0)
        return self.embedding[bucket].transpose(0, 3, 1, 2)

    def bucket_starts(self) -> list[int]:
        """The least distance of each bucket after the first."""
        exact = self.buckets // 2
        wide, ratio = self.buckets - exact, self.max_distance / exact
        # Rounded first, so that a start of 16.000000000000004 is 16.
        starts = [math.ceil(round(exact * ratio ** (n / wide), 6)) for n in range(wide)]
        return [*range(1, exact), *starts]


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """cap * tanh(x / cap) is x while that is small, and never exceeds the cap.

    Gemma Team (2024), "Gemma 2: Improving Open Language Models at a Practical Size".
    """
    return x if cap is None else cap * jnp.tanh(x / cap)


def adjust_logits(
    logits: Float[Array, "*rows vocab"], config: TransformerConfig
) -> Float[Array, "*rows vocab"]:
    """T5 scales its logits, and Gemma 2 caps them."""
    if config.logit_scale != 1:
        logits = logits * config.logit_scale
    return soft_cap(logits, config.logit_cap)


class ModernKernel(Kernel):
    """softmax(cap(scale * Q K^T) + relative bias) V, over the keys within the window.

    Grouped queries: neighbouring query heads share a key and a value head, which shrinks the
    cache. Ainslie et al. (2023), "GQA: Training Generalized Multi-Query Transformer Models from
    Multi-Head Checkpoints". The window: Beltagy et al. (2020), "Longformer".
    """

    def __init__(
        self, config: TransformerConfig, window: int | None, relative_bias: RelativeBias | None
    ) -> None:
        self.scale = config.attention_scale or 1 / math.sqrt(config.d_head)
        self.cap = config.attention_cap
        self.window = window
        self.relative_bias = relative_bias

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Integer[Array, "#batch queries"] | None,
        key_positions: Integer[Array, "#batch keys"] | None,
    ) -> tuple[PerQuery, Scores]:
        group = query.shape[2] // key.shape[2]
        key, value = key.repeat(group, axis=2), value.repeat(group, axis=2)
        scores = soft_cap(
            jnp.einsum("bqhd,bkhd->bhqk", query, key, precision=HIGHEST) * self.scale, self.cap
        )
        if query_positions is not None and key_positions is not None:
            distances = query_positions[:, :, None] - key_positions[:, None, :]
            if self.relative_bias is not None:
                scores = scores + self.relative_bias(distances)
            if self.window is not None:
                mask = mask | (jnp.abs(distances) >= self.window)[:, None]
        weights = masked_softmax(scores, mask)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision=HIGHEST), weights


class ModernAttention(MultiHeadAttention):
    """Heads of any size and fewer of them for K and V, with Q and K normalised and then turned.

    QK-norm keeps the scores from growing in training. Dehghani et al. (2023), "Scaling Vision
    Transformers to 22 Billion Parameters". Cross-attention is given no positions, so it has no
    rotation, relative bias or window.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer: Layer,
        relative_bias: RelativeBias | None,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, rngs=rngs)
        d_model, d_head, bias = config.d_model, config.d_head, config.attention_bias
        self.query = Linear(d_model, config.num_heads * d_head, use_bias=bias, rngs=rngs)
        self.key = Linear(d_model, config.kv_heads * d_head, use_bias=bias, rngs=rngs)
        self.value = Linear(d_model, config.kv_heads * d_head, use_bias=bias, rngs=rngs)
        self.output = Linear(
            config.num_heads * d_head, d_model, use_bias=config.biases_attention_output, rngs=rngs
        )
        self.query_norm = make_norm(config, d_head, rngs=rngs) if config.qk_norm else None
        self.key_norm = make_norm(config, d_head, rngs=rngs) if config.qk_norm else None
        self.rotary = Rotary(config, layer.rotation) if layer.rotation else None
        self.kernel = ModernKernel(config, layer.window, relative_bias)

    def project(
        self,
        x: Float[Array, "batch queries d_model"],
        source: Float[Array, "batch keys d_model"],
        positions: Integer[Array, "#batch queries"] | None,
    ) -> tuple[PerQuery, PerKey, PerKey]:
        query, key, value = super().project(x, source, positions)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if self.rotary is not None and positions is not None:
            query, key = self.rotary(query, key, positions)
        return query, key, value


class GatedFeedForward(FeedForward):
    """FFN(x) = (activation(x W_gate) * x W_1) W_2. With SiLU this is SwiGLU.

    Shazeer (2020), "GLU Variants Improve Transformer".
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.gate = Linear(
            config.d_model, config.d_ff, use_bias=config.feed_forward_bias, rngs=rngs
        )

    def __call__(self, x: States) -> States:
        return self.output(self.activation(self.gate(x)) * self.hidden(x))


class ModernLayer(nnx.Module):
    """A pre-norm layer of either stack, with its sublayers joined in two newer ways.

    A norm on both sides, x + Norm(Sublayer(Norm(x))): Ding et al. (2021), "CogView". Parallel
    sublayers, which all read the layer's input: Wang and Komatsuzaki (2021), "GPT-J-6B".
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer: Layer,
        attention: Part,
        feed_forward: Part,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.parallel = config.parallel_sublayers
        second_norm = (
            partial(make_norm, config, rngs=rngs) if config.sandwich_norm else lambda: None
        )
        self.self_attention = attention(config, rngs=rngs)
        self.self_attention_norm = make_norm(config, rngs=rngs)
        self.self_attention_output_norm = second_norm()
        if layer.stack == "decoder" and config.has_encoder:
            self.cross_attention = attention(config, rngs=rngs)
            self.cross_attention_norm = make_norm(config, rngs=rngs)
            self.cross_attention_output_norm = second_norm()
        self.feed_forward = feed_forward(config, rngs=rngs)
        self.feed_forward_norm = make_norm(config, rngs=rngs)
        self.feed_forward_output_norm = second_norm()
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(
        self,
        x: States,
        mask: Mask,
        positions: Integer[Array, "#batch len"],
        memory: Float[Array, "batch src_len d_model"] | None = None,
        src_mask: Bool[Array, "batch 1 #len src_len"] | None = None,
    ) -> States:
        h = self.self_attention_norm(x)
        y = self.add(x, self.self_attention(h, h, mask, positions), self.self_attention_output_norm)
        if memory is not None:
            h = self.cross_attention_norm(x if self.parallel else y)
            y = self.add(
                y, self.cross_attention(h, memory, src_mask), self.cross_attention_output_norm
            )
        h = self.feed_forward_norm(x if self.parallel else y)
        return self.add(y, self.feed_forward(h), self.feed_forward_output_norm)

    def add(self, x: States, result: States, norm: Callable[[States], States] | None) -> States:
        return x + self.dropout(result if norm is None else norm(result))


class MixtureOfExperts(nnx.Module):
    """y = Σ share_e(x) FFN_e(x), where only a token's best few experts have a share.

    Shazeer et al. (2017), "Outrageously Large Neural Networks", in the form of Jiang et al.
    (2024), "Mixtral of Experts".
    """

    def __init__(self, config: TransformerConfig, expert: Part, *, rngs: nnx.Rngs) -> None:
        self.per_token, self.renormalize = config.experts_per_token, config.renormalize_experts
        self.router = Linear(config.d_model, config.num_experts, use_bias=False, rngs=rngs)
        narrow = config.replace(d_ff=config.d_expert or config.d_ff)
        self.experts = nnx.List([expert(narrow, rngs=rngs) for _ in range(config.num_experts)])

    def __call__(self, x: States) -> States:
        shares, y = self.route(x), jnp.zeros_like(x)
        for expert, share in zip(self.experts, jnp.unstack(shares, axis=-1), strict=True):
            # A compiled shape cannot depend on the router, so each expert reads every token.
            y += share[..., None] * expert(x)
        return y

    def route(self, x: States) -> Float[Array, "batch len experts"]:
        """Each expert's share of each token. In a tie, the first expert wins."""
        logits = self.router(x)
        rank = (-logits).argsort(axis=-1, stable=True).argsort(axis=-1)
        shares = jax.nn.softmax(logits, axis=-1) * (rank < self.per_token)
        return shares / shares.sum(axis=-1, keepdims=True) if self.renormalize else shares


def make_norm(config: TransformerConfig, width: int | None = None, *, rngs: nnx.Rngs) -> nnx.Module:
    return (RMSNorm if config.norm == "rms" else LayerNorm)(
        config, width or config.d_model, rngs=rngs
    )


def make_layers(
    papers_layer: Part, config: TransformerConfig, stack: Stack, *, rngs: nnx.Rngs
) -> list[nnx.Module]:
    """The layers of a stack, each with the parts that the config asks for."""
    relative_bias = RelativeBias(config, stack) if config.positions == "relative" else None
    layers: list[nnx.Module] = []
    for layer in describe_layers(config, stack):
        attention: Part = MultiHeadAttention
        if config.has_modern_attention:
            attention = partial(ModernAttention, layer=layer, relative_bias=relative_bias)
        feed_forward: Part = GatedFeedForward if config.gated_feed_forward else FeedForward
        if layer.has_experts:
            feed_forward = partial(MixtureOfExperts, expert=feed_forward)
        if config.sandwich_norm or config.parallel_sublayers:
            layers.append(ModernLayer(config, layer, attention, feed_forward, rngs=rngs))
        else:
            layers.append(papers_layer(config, attention, feed_forward, make_norm, rngs=rngs))
    return layers
