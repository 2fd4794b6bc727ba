"""The tuned path: the readable stacks and layers, with faster linear maps and a faster kernel.

- Padding is taken out, so that only attention's kernel ever sees the batch as rows.
- The kernel never holds all of its scores, so memory grows linearly with length.
- One layer is compiled, for sizes rounded up to one of a few, and serves all that are like it.
"""

import copy
import math
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Integer, Shaped

from impl_flax.attention import Kernel, PerKey, PerQuery
from impl_flax.buckets import grow, round_up
from impl_flax.compiled import Compiled, compiled
from impl_flax.embeddings import TiedOutput, count_positions
from impl_flax.layers import States
from impl_flax.masks import Mask, padding_mask
from impl_flax.model import Transformer
from impl_flax.primitives import HIGHEST, check_x64, named_modules, peek
from triptych_specs import inputs
from triptych_specs.config import TransformerConfig
from triptych_specs.parts import attentions, replaced, with_kernels

Positions = Integer[Array, "batch len"] | None

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 64
_FEW_ROWS = 64


class FastLinear(nnx.Module):
    """A linear map that keeps its matrix as (out, in). XLA joins the activation to it unasked."""

    def __init__(self, weight: Array, bias: Any, dtype: str | None) -> None:
        self.weight = jax.block_until_ready(weight.astype(dtype or weight.dtype))
        self.bias = nnx.data(None if bias is None else bias[...])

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
        return y.reshape(*x.shape[:-1], len(self.weight))


class FastKernel(Kernel):
    """Attention in blocks. Scores that need adjusting go to the readable kernel."""

    def __init__(self, readable: Kernel, config: TransformerConfig) -> None:
        self.readable = readable if config.adjusts_scores else None
        self.scale = config.attention_scale or 1 / math.sqrt(config.d_head)

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Positions,
        key_positions: Positions,
        causal: bool = False,
    ) -> tuple[PerQuery, None]:
        """With `causal`, the future is hidden too."""
        (batch, queries, num_heads, _), keys = query.shape, key.shape[1]
        rows, size = batch, queries
        if batch * num_heads * queries * keys > _SCORES_PER_BLOCK and queries > _LEAST_QUERIES:
            rows = 1  # a rounded-up length is a small number times a power of two, so it halves
            while size % 2 == 0 and size > max(
                _SCORES_PER_BLOCK // (num_heads * keys), _LEAST_QUERIES
            ):
                size //= 2

        def attend_block(index: Any) -> PerQuery:
            row, start = index // (queries // size) * rows, index % (queries // size) * size
            of_rows, of_block = (
                partial(_cut, axis=0, start=row, size=rows),
                partial(_cut, start=start, size=size),
            )
            hidden = of_block(of_rows(mask), axis=2)
            if causal:
                hidden |= jnp.arange(keys) > start + jnp.arange(size)[:, None]
            factors = of_block(of_rows(query), axis=1), of_rows(key), of_rows(value)
            if self.readable is None:
                return self._attend(*factors, hidden)
            positions = of_block(of_rows(query_positions), axis=1), of_rows(key_positions)
            return self.readable(*factors, hidden, *positions)[0]

        blocks = batch // rows * (queries // size)
        heads = attend_block(0) if blocks == 1 else jax.lax.map(attend_block, jnp.arange(blocks))
        return heads.reshape(query.shape), None

    def _attend(self, query: PerQuery, key: PerKey, value: PerKey, mask: Mask) -> PerQuery:
        (batch, queries, _, d_head), lowest = query.shape, jnp.finfo(query.dtype).min
        # The query heads of a group become more queries for their one key head.
        grouped = (query * self.scale).swapaxes(1, 2).reshape(batch, key.shape[2], -1, d_head)
        scores = jnp.matmul(grouped, key.swapaxes(1, 2).mT, precision=HIGHEST)
        by_head = scores.reshape(batch, -1, queries, key.shape[1])
        scores = jnp.where(mask, lowest, by_head).reshape(scores.shape)
        highest = scores.max(axis=-1, keepdims=True)
        exp = jnp.exp(scores - highest)
        # Dividing after the product is less work. A blind query gets zeros.
        heads = jnp.matmul(exp, value.swapaxes(1, 2), precision=HIGHEST)
        heads *= (highest != lowest) / exp.sum(axis=-1, keepdims=True)
        return heads.reshape(batch, -1, queries, d_head).swapaxes(1, 2)


class _Alignment(NamedTuple):
    """The part of a `Packing` that a layer needs. Its shapes are all rounded up."""

    spread: Integer[Array, "batch longest"]
    aligned: Integer[Array, " tokens"]
    mask: Bool[Array, "batch 1 1 longest"]

    def to_aligned(self, x: Any) -> Any:
        return None if x is None else x[0][self.spread]

    def from_aligned(self, x: PerQuery) -> PerQuery:
        return x.reshape(-1, *x.shape[2:])[self.aligned][None]


class Packing:
    """Moves a batch's real tokens between its rows and one long row, of a rounded-up length."""

    def __init__(self, padding: Bool[Array, "batch 1 1 len"]) -> None:
        real = self.is_real = ~np.asarray(padding)[:, 0, 0]
        # For attention, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(axis=1, keepdims=True)
        columns = np.arange(round_up(int(lengths.max()), bits=3, step=2))
        self.real, aligned = _indices(real), _indices(columns < lengths)
        spread = (lengths.cumsum(axis=0) - lengths + columns).clip(max=len(self.real) - 1)
        self.mask = jnp.asarray((np.arange(len(self.real)) >= lengths.sum())[None, None, None])
        self.alignment = jax.device_put(
            _Alignment(spread, aligned, (columns >= lengths)[:, None, None])
        )

    def pack(self, x: Any) -> Any:
        if x is None:
            return None
        if x.ndim == 2:  # ids are few, and NumPy compiles nothing for their shape
            return jnp.asarray(np.broadcast_to(x, self.is_real.shape).ravel()[self.real][None])
        return _gather(x, self.real[None])

    def unpack(self, x: Shaped[Array, "1 tokens width"]) -> Shaped[Array, "batch len width"]:
        """With zeros where the padding was."""
        tokens = np.cumsum(self.is_real).reshape(self.is_real.shape) - 1
        return _gather(x, np.where(self.is_real, tokens, len(self.real)))


class PackedKernel:
    """Attention within each of the batch's rows, for tokens that are packed into one."""

    def __init__(
        self, queries: _Alignment, keys: _Alignment, causal: bool, kernel: FastKernel
    ) -> None:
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
        hidden = self.keys.mask
        heads, _ = self.kernel(
            query, key, value, hidden, query_positions, key_positions, self.causal
        )
        return self.queries.from_aligned(heads), None


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        inputs.check_product_dtype(dtype)
        config = model.config
        self.config, self.products = config, dtype
        model.eval()
        model.set_attributes(rngs=None)  # unused random streams would be arguments to every call
        if config.has_decoder:
            output: Any = model.output
            # A tied table is used as it is, and not copied.
            is_tied = isinstance(output, TiedOutput)
            weight = output.tokens.embedding.get_value() if is_tied else _transposed(output)
            self.output = nnx.data(compiled(FastLinear(weight, output.bias, dtype)))
        for name in config.stacks:
            stack = getattr(model, name)
            stored = stack.embedding.tokens.embedding.dtype
            check_x64(stored)
            # The only parameter that Flax sees, so that `nnx.grad` is noticed and not left empty.
            self.witness = nnx.Param(jnp.zeros((), stored))
            for layer in stack.layers:
                for attention in attentions(layer):
                    attention.kernel = FastKernel(attention.kernel, config)
                for _, module in [*named_modules(layer)]:
                    _tune_linear_maps(module, dtype)
            stack.layers = nnx.data([compiled(layer) for layer in stack.layers])
            stack.embedding = nnx.data(compiled(stack.embedding))
            stack.norm = nnx.data(compiled(stack.norm))
            setattr(self, name, stack)

    def encode(self, src: Array, *, src_padding: Any = None, src_types: Any = None) -> Array:
        self._check_call(src, src_padding, src_types)
        inputs.check_source(self.config, peek, src, src_padding, src_types)
        padding = padding_mask(src, self.config.src_pad_id, src_padding)
        source, positions = Packing(padding), count_positions(padding, self.config)
        encoder = _packed(self.encoder, source, source, causal=False)
        src, positions, src_types = map(source.pack, (src, positions, src_types))
        return source.unpack(encoder(src, source.mask, positions, src_types))

    def decode(
        self,
        tgt: Array,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
    ) -> Array:
        self._check_call(tgt, memory, src_mask, tgt_padding, tgt_positions)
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

    def _check_call(self, *arguments: Any) -> None:
        """Packing reads the padding's values, which `jit` and `grad` do not have."""
        check_x64(self.witness.dtype)
        arrays = (self.witness.get_value(), *arguments)
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            inputs.refuse_when_tuned("be differentiated or compiled again")


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference, on the model's device. A tuned one is returned.

    With `dtype="bfloat16"` the linear maps multiply in that, and the result no longer agrees to
    float32's tolerance.
    """
    if isinstance(model, FastTransformer):
        inputs.check_tuned_alike(model.products, dtype)
        return model
    return FastTransformer(copy.deepcopy(model), dtype)


def _tune_linear_maps(module: nnx.Module, dtype: str | None) -> None:
    for name, part in [*vars(module).items()]:
        if isinstance(part, nnx.Linear):
            setattr(module, name, FastLinear(_transposed(part), part.bias, dtype))


def _transposed(linear: nnx.Linear) -> Array:
    """In the matrix's own memory, which malloc would otherwise keep and never use again."""
    return jax.jit(jnp.transpose, donate_argnums=0)(linear.kernel.get_value())


def _packed(stack: Any, own: Packing, source: Packing, causal: bool) -> Any:
    """The stack, for the tokens of one call."""
    packed = partial(_call_packed, causal, own.alignment, source.alignment)
    return replaced(stack, layers=[partial(packed, layer) for layer in stack.layers])


@partial(jax.jit, static_argnums=0)
def _call_packed(
    causal: bool, own: _Alignment, source: _Alignment, layer: Compiled, *arguments: Any
) -> States:
    within, across = (
        partial(PackedKernel, own, own, causal),
        partial(PackedKernel, own, source, False),
    )
    return with_kernels(layer.module(), self_attention=within, cross_attention=across)(*arguments)


def _indices(chosen: Bool[np.ndarray, "batch len"]) -> Integer[np.ndarray, " tokens"]:
    """Flat indices, filled up to a round number with spares whose results nobody reads."""
    indices = np.flatnonzero(chosen)
    return grow(indices, (round_up(len(indices), bits=4, step=16),))


def _cut(x: Any, axis: int, start: Any, size: int) -> Any:
    """A block of an array. An axis of length 1 is broadcast, and so stays whole."""
    is_whole = x is None or x.shape[axis] in (1, size)
    return x if is_whole else jax.lax.dynamic_slice_in_dim(x, start, size, axis)


@jax.jit
def _gather(x: Array, tokens: Array) -> Array:
    """Vectors by their flat indices. An index past the end gives zeros."""
    return x.reshape(-1, x.shape[-1]).at[tokens].get(mode="fill", fill_value=0)
