"""The tuned path: the readable stacks and layers, with faster parts put in.

- Padding is taken out, so that only attention ever sees the batch as rows.
- Attention never holds all of its scores, so memory grows linearly with length.
- BLAS gets one large product per linear map, and what follows it happens in place.
"""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped
from numpy import ndarray

from impl_numpy.attention import MultiHeadAttention, PerKey, PerQuery
from impl_numpy.embeddings import Embedding, TiedOutput, sinusoids
from impl_numpy.layers import ACTIVATIONS, AddAndNorm, FeedForward, States
from impl_numpy.masks import Mask
from impl_numpy.model import Transformer, padding_mask, peek
from impl_numpy.primitives import Table
from triptych_specs.errors import InputError
from triptych_specs.inputs import check_memory, check_source, check_target

Rows = Shaped[ndarray, "batch len ..."]
Packed = Shaped[ndarray, "1 tokens ..."]

_LARGEST_TABLE = 1 << 23
_SCORES_PER_BLOCK = 1 << 20
_FEW_ROWS, _OUTPUTS_PER_BLOCK = 64, 1024
_VALUES_PER_BLOCK = 1 << 15  # an activation makes many passes: these stay in the cache


class Packing:
    """Moves a batch's real tokens between its rows and one long row without padding."""

    def __init__(self, padding: Bool[ndarray, "batch len"]) -> None:
        self.shape, self.is_full = padding.shape, not padding.any()
        lengths = (~padding).sum(axis=1, keepdims=True)
        columns = np.arange(max(lengths.max(), 1))
        # For attention, each row's tokens move to its start: then padding is always in the future.
        self.visible = columns < lengths
        self.real, self.aligned = _indices(~padding), _indices(self.visible)
        starts = lengths.cumsum(axis=0) - lengths
        self.spread = (starts + columns).clip(max=len(self.real) - 1).ravel()
        self.positions = (self.real % self.shape[1])[None]

    def pack(self, x: Rows) -> Packed:
        return self._take(x.reshape(-1, *x.shape[2:]), self.real)[None]

    def unpack(self, x: Packed) -> Rows:
        """With zeros where the padding was."""
        if self.is_full:
            return x.reshape(*self.shape, -1)
        rows = np.zeros((math.prod(self.shape), x.shape[2]), x.dtype)
        rows[self.real] = x[0]
        return rows.reshape(*self.shape, -1)

    def to_aligned(self, x: Packed) -> Rows:
        return self._take(x[0], self.spread).reshape(*self.visible.shape, *x.shape[2:])

    def from_aligned(self, x: Rows) -> Packed:
        return self._take(x.reshape(-1, *x.shape[2:]), self.aligned)[None]

    def _take(self, x: ndarray, indices: ndarray) -> ndarray:
        return x if self.is_full else x[indices]


class Layout(NamedTuple):
    """Goes through the readable layers in place of a mask."""

    queries: Packing
    keys: Packing
    causal: bool = False


class FastLinear:
    """A linear map and, optionally, the activation after it. It keeps its matrix as (out, in)."""

    def __init__(
        self, weight: ndarray, bias: ndarray | None, activation: str | None = None
    ) -> None:
        self.weight, self.bias, self.activation = np.ascontiguousarray(weight.T), bias, activation

    def __call__(self, x: Float[ndarray, "*rows d_in"]) -> Float[ndarray, "*rows d_out"]:
        rows = x.reshape(-1, x.shape[-1])  # on three axes, @ makes a product per row
        if 1 < len(rows) <= _FEW_ROWS:
            # BLAS is quicker with the few rows on the right. Blocks are turned back in the cache.
            y = np.empty((len(rows), len(self.weight)), x.dtype)
            for block in _slices(len(self.weight), _OUTPUTS_PER_BLOCK):
                y[:, block] = (self.weight[block] @ rows.T).T
        else:
            y = rows @ self.weight.T
        if self.bias is not None:
            y += self.bias
        if self.activation is not None:
            _activate(y.reshape(-1), self.activation)
        return y.reshape(*x.shape[:-1], -1)


class _FastOutput(FastLinear):
    def unpacked(self, x: Packed, packing: Packing) -> Float[ndarray, "batch len vocab"]:
        """`packing.unpack(self(x))`, without a second array of all the logits."""
        logits = np.zeros((math.prod(packing.shape), len(self.weight)), x.dtype)
        for block in _slices(len(self.weight), 2 * _OUTPUTS_PER_BLOCK):
            bias = None if self.bias is None else self.bias[block]
            logits[packing.real, block] = FastLinear(self.weight[block].T, bias)(x[0])
        return logits.reshape(*packing.shape, -1)


class FastFeedForward:
    def __init__(self, readable: FeedForward) -> None:
        hidden, output = readable.hidden, readable.output
        self.hidden = FastLinear(hidden.weight, hidden.bias, readable.activation)
        self.output = FastLinear(output.weight, output.bias)

    def __call__(self, x: States, record: object = None) -> States:
        return self.output(self.hidden(x))


class FastAttention(MultiHeadAttention):
    def __init__(self, readable: MultiHeadAttention) -> None:
        self.num_heads = readable.num_heads
        for name in ("query", "key", "value", "output"):
            linear = getattr(readable, name)
            setattr(self, name, FastLinear(linear.weight, linear.bias))

    def __call__(self, x: Packed, source: Packed, mask: Any, record: object = None) -> Packed:
        queries, keys, causal = mask
        query = queries.to_aligned(self.split_heads(self.query(x)))
        key, value = map(keys.to_aligned, self.project(source))
        hidden = None if causal or keys.is_full else ~keys.visible[:, None, None, :]
        heads = queries.from_aligned(_attention(query, key, value, hidden, causal))
        return self.output(heads.reshape(x.shape))

    def attend(
        self, x: States, key: PerKey, value: PerKey, mask: Mask, record: object = None
    ) -> States:
        """For the cache, whose rows are not packed."""
        heads = _attention(self.split_heads(self.query(x)), key, value, mask, causal=False)
        return self.output(heads.reshape(x.shape))


class _FastAddAndNorm(AddAndNorm):
    def __init__(self, readable: AddAndNorm) -> None:
        vars(self).update(vars(readable))

    def __call__(self, x: States) -> States:
        y = x - x.mean(axis=-1, keepdims=True)
        y *= 1 / np.sqrt(np.vecdot(y, y)[..., None] / y.shape[-1] + self.eps)
        y *= self.weight
        y += self.bias
        return y


class FastTransformer:
    """Called like a `Transformer`, for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a layer at a time, so that the weights are never held twice."""
        if dtype is not None:
            raise InputError(f"NumPy multiplies in the weights' dtype only, not in {dtype}")
        self.config = model.config
        for stack in self.config.stacks:
            for layer in getattr(model, stack).layers:
                for name, part in list(vars(layer).items()):
                    if isinstance(part, MultiHeadAttention):
                        setattr(layer, name, FastAttention(part))
                    elif isinstance(part, AddAndNorm):
                        setattr(layer, name, _FastAddAndNorm(part))
                layer.feed_forward = FastFeedForward(layer.feed_forward)
            _tabulate(getattr(model, stack).embedding)
            setattr(self, stack, getattr(model, stack))
        if self.config.has_decoder:
            output = model.output
            weight = output.tokens.weight.T if isinstance(output, TiedOutput) else output.weight
            self.output = _FastOutput(weight, output.bias)

    encoder: Any
    decoder: Any
    __call__ = Transformer.__call__

    def encode(
        self, src: Rows, *, src_padding: Any = None, src_types: Any = None, record: object = None
    ) -> States:
        check_source(self.config, peek, src, src_padding, src_types)
        source = Packing(padding_mask(src, self.config.src_pad_id, src_padding)[:, 0, 0])
        ids = source.pack(src)
        types = None if src_types is None else source.pack(src_types)
        return source.unpack(self.encoder(ids, Layout(source, source), source.positions, types))

    def decode(
        self,
        tgt: Rows,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
        record: object = None,
    ) -> Float[ndarray, "batch tgt_len vocab"]:
        check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        check_memory(self.config, tgt, memory, src_mask)
        target = Packing(padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)[:, 0, 0])
        ids, positions, cross = target.pack(tgt), target.positions, None
        if tgt_positions is not None:
            positions = target.pack(tgt_positions)
        if memory is not None:
            source = Packing(src_mask[:, 0, 0])
            memory, cross = source.pack(memory), Layout(target, source)
        x = self.decoder(ids, Layout(target, target, causal=True), memory, cross, positions)
        return self.output.unpacked(x, target)


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference. BLAS has no bfloat16, so `dtype` must be None."""
    return FastTransformer(copy.deepcopy(model), dtype)


def _tabulate(embedding: Embedding) -> None:
    """Compute the sinusoids once and not for every token of every call, if the table is small."""
    config, tokens = embedding.config, embedding.tokens.weight
    if embedding.positions is None and config.max_len * config.d_model <= _LARGEST_TABLE:
        positions = np.arange(-config.position_offset, config.max_len)
        embedding.positions = Table(len(positions), config.d_model)
        embedding.positions.weight = sinusoids(positions[None], config)[0].astype(tokens.dtype)


def _attention(
    query: PerQuery, key: PerKey, value: PerKey, hidden: Mask | None, causal: bool
) -> PerQuery:
    """In blocks: of whole rows while those are small, then of one head's queries."""
    heads = np.empty(query.shape, query.dtype)
    out, query, key, value = (x.swapaxes(1, 2) for x in (heads, query, key, value))
    rows, num_heads, queries, d_head = query.shape
    keys, lowest = key.shape[2], np.finfo(query.dtype).min
    query = query * (1 / math.sqrt(d_head))
    query_step = max(_SCORES_PER_BLOCK // keys, 1)
    head_step = max(query_step // queries, 1)
    row_step = max(head_step // num_heads, 1)
    if hidden is not None:
        hidden = np.broadcast_to(hidden, (rows, 1, queries, keys))
    for row in _slices(rows, row_step):
        for head in _slices(num_heads, head_step):
            for block in _slices(queries, query_step):
                scores = query[row, head, block] @ key[row, head].swapaxes(2, 3)
                mask = None if hidden is None else hidden[row, :, block]
                if causal:
                    mask = np.arange(keys) > np.arange(queries)[block, None]
                if mask is not None:
                    np.copyto(scores, lowest, where=mask)
                highest = scores.max(axis=-1, keepdims=True)
                scores -= highest
                np.exp(scores, out=scores)
                # Dividing after the product is less work. A blind query gets zeros.
                scale = (highest != lowest) / scores.sum(axis=-1, keepdims=True)
                np.multiply(scores @ value[row, head], scale, out=out[row, head, block])
    return heads


def _indices(chosen: Bool[ndarray, "batch len"]) -> ndarray:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = np.flatnonzero(chosen)
    return indices if len(indices) else np.zeros(1, int)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _activate(values: Float[ndarray, " size"], activation: str) -> None:
    if activation == "relu":
        np.maximum(values, 0, out=values)
        return
    is_float32_gelu = activation == "gelu" and values.dtype == np.float32
    function = _float32_gelu if is_float32_gelu else ACTIVATIONS[activation]
    for block in _slices(len(values), _VALUES_PER_BLOCK):
        values[block] = function(values[block])


def _float32_gelu(x: Float[ndarray, " size"]) -> Float[ndarray, " size"]:
    """relu(x) - |x| P(Z > |x|). SciPy's erf is not vectorised, so the tail comes from formula
    26.2.17 of Abramowitz and Stegun, whose error of 7.5e-8 is that of float32."""
    size = np.abs(x)
    t = 1 / (1 + 0.2316419 * size)
    tail = np.zeros_like(x)
    for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
        tail += coefficient / math.sqrt(2 * math.pi)
        tail *= t
    tail *= np.exp(-0.5 * x * x)
    return np.maximum(x, 0) - size * tail
