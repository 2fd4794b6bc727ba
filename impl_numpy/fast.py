"""The tuned path: the readable stacks and layers, with faster linear maps and a faster kernel.

- Padding is taken out, so that only attention's kernel ever sees the batch as rows.
- The kernel never holds all of its scores, so memory grows linearly with length.
- BLAS gets one large product per linear map, and what follows it happens in place.
"""

import copy
import itertools
import math
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Integer, Shaped
from numpy import ndarray

from impl_numpy.attention import Kernel, PerKey, PerQuery
from impl_numpy.embeddings import TiedOutput, count_positions
from impl_numpy.layers import ACTIVATIONS, FeedForward
from impl_numpy.masks import Mask, padding_mask
from impl_numpy.model import Transformer
from impl_numpy.primitives import Linear, Module, peek
from triptych_specs import inputs
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.parts import attentions, replaced, with_kernels

Positions = Integer[ndarray, "#batch len"] | None
Values = TypeVar("Values", ndarray, ndarray | None)

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 64
_FEW_ROWS, _OUTPUTS_PER_BLOCK = 64, 1024
_VALUES_PER_BLOCK = 1 << 15  # an activation makes many passes: these stay in the cache


class FastLinear(Module):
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
        return y.reshape(*x.shape[:-1], len(self.weight))


class FastKernel(Kernel):
    """Attention in blocks, in place. Scores that need adjusting go to the readable kernel."""

    def __init__(self, readable: Kernel, config: TransformerConfig) -> None:
        self.readable = readable if config.adjusts_scores else None
        self.scale = config.attention_scale or 1 / math.sqrt(config.d_head)

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask | None,
        query_positions: Positions,
        key_positions: Positions,
        causal: bool = False,
    ) -> tuple[PerQuery, None]:
        """With `causal`, the future is hidden and there is no mask."""
        (batch, queries, num_heads, _), keys = query.shape, key.shape[1]
        step = max(_SCORES_PER_BLOCK // (num_heads * keys), _LEAST_QUERIES)
        heads = np.empty(query.shape, query.dtype)
        for rows, block in itertools.product(
            _slices(batch, step // queries), _slices(queries, step)
        ):
            hidden = None if mask is None else _cut(mask, rows, slice(None), block)
            if causal:
                hidden = (np.arange(keys) > np.arange(queries)[block, None])[None, None]
            factors = query[rows, block], key[rows], value[rows]
            if self.readable is None:
                heads[rows, block] = self._attend(*factors, hidden)
                continue
            hidden = np.zeros((1, 1, 1, keys), bool) if hidden is None else hidden
            positions = _cut(query_positions, rows, block), _cut(key_positions, rows)
            heads[rows, block], _ = self.readable(*factors, hidden, *positions)
        return heads, None

    def _attend(self, query: PerQuery, key: PerKey, value: PerKey, mask: Mask | None) -> PerQuery:
        (batch, queries, _, d_head), lowest = query.shape, np.finfo(query.dtype).min
        # The query heads of a group become more queries for their one key head.
        grouped = (query * self.scale).swapaxes(1, 2).reshape(batch, key.shape[2], -1, d_head)
        scores = grouped @ key.transpose(0, 2, 3, 1)
        if mask is not None:
            np.copyto(scores.reshape(batch, -1, queries, key.shape[1]), lowest, where=mask)
        highest = scores.max(axis=-1, keepdims=True)
        scores -= highest
        np.exp(scores, out=scores)
        # Dividing after the product is less work. A blind query gets zeros.
        heads = scores @ value.swapaxes(1, 2)
        heads *= (highest != lowest) / scores.sum(axis=-1, keepdims=True)
        return heads.reshape(batch, -1, queries, d_head).swapaxes(1, 2)


class Packing:
    """Moves a batch's real tokens between its rows and one long row. Without padding they stay."""

    def __init__(self, padding: Bool[ndarray, "batch 1 1 len"]) -> None:
        real = ~padding[:, 0, 0]
        self.shape, self.is_full = real.shape, bool(real.all())
        self.mask, self.aligned_mask = padding, None
        if self.is_full:
            return
        # For attention, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(axis=1, keepdims=True)
        columns = np.arange(max(lengths.max(), 1))
        self.real, self.aligned = _indices(real), _indices(columns < lengths)
        self.spread = (lengths.cumsum(axis=0) - lengths + columns).clip(max=len(self.real) - 1)
        self.mask = padding.ravel()[self.real][None, None, None]
        self.aligned_mask = (columns >= lengths)[:, None, None]

    def pack(self, x: Values) -> Values:
        if self.is_full or x is None:
            return x
        rows = np.broadcast_to(x, (*self.shape, *x.shape[2:]))
        return rows.reshape(-1, *x.shape[2:])[self.real][None]

    def unpack(self, x: Shaped[ndarray, "1 tokens width"]) -> Shaped[ndarray, "batch len width"]:
        """With zeros where the padding was."""
        if self.is_full:
            return x
        rows = np.zeros((math.prod(self.shape), x.shape[2]), x.dtype)
        rows[self.real] = x[0]
        return rows.reshape(*self.shape, -1)

    def to_aligned(self, x: Values) -> Values:
        return x if self.is_full or x is None else x[0][self.spread]

    def from_aligned(self, x: PerQuery) -> PerQuery:
        return x if self.is_full else x.reshape(-1, *x.shape[2:])[self.aligned][None]


class PackedKernel:
    """Attention within each of the batch's rows, for tokens that are packed into one."""

    def __init__(self, queries: Packing, keys: Packing, causal: bool, kernel: FastKernel) -> None:
        self.queries, self.keys, self.causal, self.kernel = queries, keys, causal, kernel

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Positions,
        key_positions: Positions,
    ) -> tuple[PerQuery, None]:
        """`mask` hides padding alone, which the packings know of."""
        query, query_positions = map(self.queries.to_aligned, (query, query_positions))
        key, value, key_positions = map(self.keys.to_aligned, (key, value, key_positions))
        hidden = None if self.causal else self.keys.aligned_mask
        heads, _ = self.kernel(
            query, key, value, hidden, query_positions, key_positions, self.causal
        )
        return self.queries.from_aligned(heads), None


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        _check_dtype(dtype)
        self.config = config = model.config
        for stack in config.stacks:
            setattr(self, stack, getattr(model, stack))
            for layer in getattr(self, stack).layers:
                for attention in attentions(layer):
                    attention.kernel = FastKernel(attention.kernel, config)
                for _, module in [*layer.named_modules()]:
                    _tune_linear_maps(module, config)
        if config.has_decoder:
            output: Any = model.output
            weight = output.tokens.weight.T if isinstance(output, TiedOutput) else output.weight
            self.output = FastLinear(weight, output.bias)

    def encode(self, src: ndarray, *, src_padding: Any = None, src_types: Any = None) -> ndarray:
        inputs.check_source(self.config, peek, src, src_padding, src_types)
        padding = padding_mask(src, self.config.src_pad_id, src_padding)
        source, positions = Packing(padding), count_positions(padding, self.config)
        encoder = _packed(self.encoder, source, source, causal=False)
        src, positions, src_types = map(source.pack, (src, positions, src_types))
        return source.unpack(encoder(src, source.mask, positions, src_types))

    def decode(
        self,
        tgt: ndarray,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
    ) -> ndarray:
        inputs.check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        inputs.check_memory(self.config, tgt, memory, src_mask)
        padding = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        target, positions = Packing(padding), count_positions(padding, self.config, tgt_positions)
        source = target if src_mask is None else Packing(src_mask)
        decoder = _packed(self.decoder, target, source, causal=True)
        tgt, positions = map(target.pack, (tgt, positions))
        states = decoder(tgt, target.mask, positions, source.pack(memory), source.mask)
        return target.unpack(self.predict(states))

    def trace(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("be traced")

    def to_weights(self) -> NoReturn:
        inputs.refuse_when_tuned("give its weights back")


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference. A tuned one is returned."""
    _check_dtype(dtype)
    return model if isinstance(model, FastTransformer) else FastTransformer(copy.deepcopy(model))


def _check_dtype(dtype: str | None) -> None:
    if dtype is not None:  # BLAS has no bfloat16
        raise InputError(f"NumPy multiplies in the weights' dtype only, not in {dtype}")


def _tune_linear_maps(module: Module, config: TransformerConfig) -> None:
    """Replace a module's own. The one before a feed-forward layer's activation takes that over."""
    activated = None
    if isinstance(module, FeedForward):
        activated = "gate" if config.gated_feed_forward else "hidden"
        module.activation = np.asarray
    for name, part in [*vars(module).items()]:
        if isinstance(part, Linear):
            activation = config.activation if name == activated else None
            setattr(module, name, FastLinear(part.weight, part.bias, activation))


def _packed(stack: Any, own: Packing, source: Packing, causal: bool) -> Any:
    """The stack, for the tokens of one call."""
    within, across = (
        partial(PackedKernel, own, own, causal),
        partial(PackedKernel, own, source, False),
    )
    layers = [with_kernels(x, self_attention=within, cross_attention=across) for x in stack.layers]
    return replaced(stack, layers=layers)


def _indices(chosen: Bool[ndarray, "batch len"]) -> Integer[ndarray, " tokens"]:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = np.flatnonzero(chosen)
    return indices if len(indices) else np.zeros(1, int)


def _slices(size: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, start + step) for start in range(0, size, step)]


def _cut(x: Values, *slices: slice) -> Values:
    """A block of an array, whose axes of length 1 are broadcast and so stay whole."""
    if x is None:
        return x
    return x[tuple(cut if n > 1 else slice(None) for cut, n in zip(slices, x.shape, strict=False))]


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
