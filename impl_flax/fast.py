"""The tuned path: the readable stacks and layers, with faster parts put in.

- Padding is taken out, so that only attention ever sees the batch as rows.
- Attention never holds all of its scores, so memory grows linearly with length.
- One layer is compiled, for sizes rounded up to one of a few, and serves its whole stack.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Shaped

from impl_flax.attention import MultiHeadAttention, PerKey, PerQuery
from impl_flax.buckets import grow, round_up
from impl_flax.embeddings import TiedOutput
from impl_flax.layers import ACTIVATIONS, FeedForward, States
from impl_flax.masks import Mask
from impl_flax.model import Transformer, padding_mask, peek
from impl_flax.primitives import HIGHEST, check_x64
from triptych_specs.inputs import check_memory, check_product_dtype, check_source, check_target

Rows = Shaped[Array, "batch len ..."]
Packed = Shaped[Array, "1 tokens ..."]

_SCORES_PER_BLOCK = 1 << 20
_FEW_ROWS = 64


class Packing(nnx.Pytree):
    """Moves a batch's real tokens between its rows and one long row without padding."""

    def __init__(self, padding: Bool[np.ndarray, "batch len"]) -> None:
        lengths = (~padding).sum(axis=1, keepdims=True)
        columns = np.arange(round_up(int(lengths.max()), bits=3, step=2))
        # For attention, each row's tokens move to its start: then padding is always in the future.
        visible = columns < lengths
        real, aligned = _indices(~padding), _indices(visible)
        starts = lengths.cumsum(axis=0) - lengths
        spread = (starts + columns).clip(max=len(real) - 1)
        arrays = jax.device_put((visible, real, aligned, spread))
        self.visible, self.real, self.aligned, self.spread = arrays

    @jax.jit
    def pack(self, x: Rows) -> Packed:
        return x.reshape(-1, *x.shape[2:])[self.real][None]

    def unpack(self, x: Packed, padding: Bool[np.ndarray, "batch len"]) -> Rows:
        """With zeros at the padding. Kept in `self`, its exact shape would recompile the layers."""
        tokens = np.cumsum(~padding).reshape(padding.shape) - 1
        return _gather(x, np.where(padding, len(self.real), tokens))

    def to_aligned(self, x: Packed) -> Rows:
        return x[0][self.spread]

    def from_aligned(self, x: Rows) -> Packed:
        return x.reshape(-1, *x.shape[2:])[self.aligned][None]


@jax.tree_util.register_dataclass
@dataclass
class Layout:
    """Goes through the readable layers in place of a mask."""

    queries: Packing
    keys: Packing
    causal: bool = field(default=False, metadata={"static": True})


class FastLinear(nnx.Module):
    """A linear map, with its matrix as (out, in), and, optionally, the activation after it."""

    def __init__(
        self, weight: Array, bias: Any, dtype: str | None, activation: str | None = None
    ) -> None:
        self.weight = jax.block_until_ready(weight.astype(dtype or weight.dtype))
        self.bias = nnx.data(None if bias is None else bias[...])
        self.activation = activation

    def __call__(self, x: Float[Array, "*rows d_in"]) -> Float[Array, "*rows d_out"]:
        rows = x.reshape(-1, x.shape[-1]).astype(self.weight.dtype)
        options: Any = {"precision": HIGHEST, "preferred_element_type": x.dtype}
        if len(rows) > _FEW_ROWS:
            y = jnp.einsum("ri,oi->ro", rows, self.weight, **options)
        else:
            # XLA repacks the right-hand factor on every call, so that should be the small one.
            # The barrier keeps it from swapping them back.
            y = jnp.einsum("oi,ri->or", self.weight, rows, **options)
            y = jax.lax.optimization_barrier(y).T
        y = y if self.bias is None else y + self.bias
        y = y if self.activation is None else ACTIVATIONS[self.activation](y)
        return y.reshape(*x.shape[:-1], -1)


class FastFeedForward(nnx.Module):
    def __init__(self, readable: FeedForward, dtype: str | None) -> None:
        hidden, output = readable.hidden, readable.output
        self.hidden = FastLinear(_transposed(hidden), hidden.bias, dtype, readable.activation)
        self.output = FastLinear(_transposed(output), output.bias, dtype)

    def __call__(self, x: States, record: object = None) -> States:
        return self.output(self.hidden(x))


class FastAttention(MultiHeadAttention):
    def __init__(self, readable: MultiHeadAttention, dtype: str | None) -> None:
        self.num_heads = readable.num_heads
        for name in ("query", "key", "value", "output"):
            linear = getattr(readable, name)
            setattr(self, name, FastLinear(_transposed(linear), linear.bias, dtype))

    def __call__(self, x: Packed, source: Packed, mask: Any, record: object = None) -> Packed:
        queries, keys, causal = mask.queries, mask.keys, mask.causal
        query = queries.to_aligned(self.split_heads(self.query(x)))
        key, value = map(keys.to_aligned, self.project(source))
        hidden = ~keys.visible[:, None, None, :]
        heads = queries.from_aligned(_attention(query, key, value, hidden, causal))
        return self.output(heads.reshape(x.shape))

    def attend(
        self, x: States, key: PerKey, value: PerKey, mask: Mask, record: object = None
    ) -> States:
        """For the cache, whose rows are not packed."""
        query = self.split_heads(self.query(x))
        query, key, value = (y.swapaxes(1, 2) for y in (query, key, value))
        heads = _attend_block(query, key, value, mask).swapaxes(1, 2)
        return self.output(heads.reshape(x.shape))


class FastTransformer:
    """Called like a `Transformer`, for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a layer at a time, so that the weights are never held twice."""
        check_product_dtype(dtype)
        self.config = model.config
        model.eval()
        # Unused random streams would be arguments to every compiled call.
        model.set_attributes(rngs=None)
        for stack in self.config.stacks:
            self._dtype = getattr(model, stack).embedding.tokens.embedding.dtype
            check_x64(self._dtype)
            for layer in getattr(model, stack).layers:
                for name, part in list(vars(layer).items()):
                    if isinstance(part, MultiHeadAttention):
                        setattr(layer, name, FastAttention(part, dtype))
                layer.feed_forward = FastFeedForward(layer.feed_forward, dtype)
            setattr(self, stack, getattr(model, stack))
        if self.config.has_decoder:
            output = model.output
            if isinstance(output, TiedOutput):
                weight = output.tokens.embedding.get_value()  # the table itself, and no copy
            else:
                weight = _transposed(output)
            self.output = FastLinear(weight, output.bias, dtype)

    encoder: Any
    decoder: Any
    __call__ = Transformer.__call__

    def encode(
        self, src: Rows, *, src_padding: Any = None, src_types: Any = None, record: object = None
    ) -> States:
        check_x64(self._dtype)
        check_source(self.config, peek, src, src_padding, src_types)
        padding = np.asarray(padding_mask(src, self.config.src_pad_id, src_padding))[:, 0, 0]
        source = Packing(padding)
        x = _embed(self.encoder, source, src, None, src_types)
        x = _run_layers(self.encoder, x, Layout(source, source))
        return source.unpack(x, padding)

    def decode(
        self,
        tgt: Rows,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
        record: object = None,
    ) -> Float[Array, "batch tgt_len vocab"]:
        check_x64(self._dtype)
        check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        check_memory(self.config, tgt, memory, src_mask)
        padding = np.asarray(padding_mask(tgt, self.config.tgt_pad_id, tgt_padding))[:, 0, 0]
        target, cross = Packing(padding), None
        if memory is not None:
            source = Packing(np.asarray(src_mask)[:, 0, 0])
            memory, cross = source.pack(memory), Layout(target, source)
        x = _embed(self.decoder, target, tgt, tgt_positions, None)
        x = _run_layers(self.decoder, x, Layout(target, target, causal=True), memory, cross)
        return target.unpack(_call(self.output, x), padding)


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference, on the model's device.

    With `dtype="bfloat16"` the linear maps multiply in that, and the result no longer agrees to
    float32's tolerance.
    """
    return FastTransformer(copy.deepcopy(model), dtype)


def _attention(query: PerQuery, key: PerKey, value: PerKey, hidden: Mask, causal: bool) -> PerQuery:
    """In blocks: all at once while that is small, else some of one head's queries at a time."""
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    (rows, heads, queries, d_head), keys = query.shape, key.shape[2]

    def future(start: Any, count: int) -> Array:
        return (jnp.arange(keys) > start + jnp.arange(count)[:, None]) & causal

    if rows * heads * queries * keys <= _SCORES_PER_BLOCK:
        return _attend_block(query, key, value, hidden | future(0, queries)).swapaxes(1, 2)

    # A rounded-up length is a small number times a power of two, so it halves evenly.
    size = queries
    while size % 2 == 0 and size * keys > _SCORES_PER_BLOCK:
        size //= 2
    blocks = query.reshape(rows, heads, -1, size, d_head)

    def attend_one(index: Array) -> Array:
        row, head, block = jnp.unravel_index(index, blocks.shape[:3])
        mask = hidden[row, 0] | future(block * size, size)
        return _attend_block(blocks[row, head, block], key[row, head], value[row, head], mask)

    results = jax.lax.map(attend_one, jnp.arange(math.prod(blocks.shape[:3])))
    return results.reshape(query.shape).swapaxes(1, 2)


def _attend_block(query: Array, key: Array, value: Array, mask: Array) -> Array:
    lowest = jnp.finfo(query.dtype).min
    scores = jnp.matmul(query / math.sqrt(query.shape[-1]), key.mT, precision=HIGHEST)
    scores = jnp.where(mask, lowest, scores)
    highest = scores.max(axis=-1, keepdims=True)
    exp = jnp.exp(scores - highest)
    # Dividing after the product is less work. A blind query gets zeros.
    scale = (highest != lowest) / exp.sum(axis=-1, keepdims=True)
    return jnp.matmul(exp, value, precision=HIGHEST) * scale


def _transposed(linear: nnx.Linear) -> Array:
    """In the kernel's own memory, which malloc would otherwise keep and never use again."""
    return jax.jit(jnp.transpose, donate_argnums=0)(linear.kernel.get_value())


def _indices(chosen: Bool[np.ndarray, "batch len"]) -> np.ndarray:
    """Flat indices, filled up to a round number with spares whose results nobody reads."""
    indices = np.flatnonzero(chosen)
    return grow(indices, (round_up(len(indices), bits=4, step=16),))


@jax.jit
def _call(module: Any, *arguments: Any) -> Array:
    return module(*arguments)


def _embed(stack: Any, packing: Packing, ids: Rows, positions: Any, types: Any) -> Packed:
    real = np.asarray(packing.real)[None]
    if positions is None:
        positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    packed = [None if x is None else np.asarray(x).ravel()[real] for x in (ids, positions, types)]
    return _call(stack.embedding, *packed)


def _run_layers(stack: Any, x: Packed, *arguments: Any) -> Packed:
    for layer in stack.layers:
        x = _call(layer, x, *arguments)
    return x if stack.norm is None else _call(stack.norm, x)


@jax.jit
def _gather(x: Packed, tokens: Array) -> Rows:
    return x[0].at[tokens].get(mode="fill", fill_value=0)
