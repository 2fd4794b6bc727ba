"""The tuned path: the readable stacks and layers, with faster linear maps and a faster kernel.

- Padding is taken out, so that only attention's kernel ever sees the batch as rows.
- The kernel never holds all of its scores, so memory grows linearly with length.
- Matrices are packed once into the layout that oneDNN multiplies fastest.
"""

import copy
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Integer, Shaped
from torch import Tensor, nn

from impl_torch import onednn
from impl_torch.attention import Kernel, PerKey, PerQuery
from impl_torch.embeddings import TiedOutput, count_positions
from impl_torch.layers import ACTIVATIONS, FeedForward
from impl_torch.masks import Mask, padding_mask
from impl_torch.model import Transformer
from impl_torch.primitives import peek, without_gradient
from triptych_specs import inputs
from triptych_specs.config import TransformerConfig
from triptych_specs.parts import attentions, replaced, with_kernels

Positions = Integer[Tensor, "#batch len"] | None
Values = TypeVar("Values", Tensor, Tensor | None)

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 32


class FastLinear(nn.Module):
    """A linear map and, optionally, the activation after it."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: str | None, activation: str | None = None
    ) -> None:
        super().__init__()
        self.dtype = getattr(torch, dtype) if dtype else weight.dtype
        self.activation = activation
        self.weight = onednn.packed(weight.detach().to(self.dtype))
        self.bias = None if bias is None else bias.detach().to(self.dtype)

    def forward(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], len(self.weight))
        factors = x.to(self.dtype), self.weight, self.bias
        if self.weight.is_mkldnn:
            return onednn.linear(*factors, self.activation).to(x.dtype)
        y = F.linear(*factors).to(x.dtype)
        return y if self.activation is None else ACTIVATIONS[self.activation](y)

    def __getstate__(self) -> dict[str, Any]:
        """A packed matrix cannot be copied or pickled, and suits one kind of CPU only."""
        return vars(self) | {"weight": self.weight.to_dense()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"weight": onednn.packed(state["weight"])})


class FastKernel(Kernel):
    """PyTorch's fused kernel. Scores that it cannot adjust go to the readable one, in blocks."""

    def __init__(self, readable: Kernel, config: TransformerConfig) -> None:
        super().__init__()
        self.readable = readable if config.adjusts_scores else None
        self.scale = config.attention_scale

    def forward(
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
        if self.readable is None:
            query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
            visible = None if mask is None else ~mask
            heads = F.scaled_dot_product_attention(
                query, key, value, visible, is_causal=causal, scale=self.scale, enable_gqa=True
            )
            return heads.swapaxes(1, 2), None

        (batch, queries, num_heads, _), keys, blocks = query.shape, key.shape[1], []
        step = max(_SCORES_PER_BLOCK // (batch * num_heads * keys), _LEAST_QUERIES)
        index = torch.arange(max(queries, keys), device=query.device)
        for block in (
            slice(start, min(start + step, queries)) for start in range(0, queries, step)
        ):
            hidden = ((index[:keys] > index[block, None]) & causal)[None, None]
            hidden = hidden if mask is None else mask.expand(-1, 1, queries, keys)[:, :, block]
            positions = None if query_positions is None else query_positions[:, block]
            heads, _ = self.readable(query[:, block], key, value, hidden, positions, key_positions)
            blocks.append(heads)
        return torch.cat(blocks, dim=1), None


class Packing:
    """Moves a batch's real tokens between its rows and one long row. Without padding they stay."""

    def __init__(self, padding: Bool[Tensor, "batch 1 1 len"]) -> None:
        real = ~padding[:, 0, 0]
        self.shape, self.is_full = real.shape, bool(real.all())
        self.mask, self.aligned_mask = padding, None
        if self.is_full:
            return
        # For attention, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(dim=1, keepdim=True)
        columns = torch.arange(max(int(lengths.max()), 1), device=real.device)
        self.real, self.aligned = _indices(real), _indices(columns < lengths)
        self.spread = (lengths.cumsum(dim=0) - lengths + columns).clamp(max=len(self.real) - 1)
        self.mask = padding.flatten()[self.real][None, None, None]
        self.aligned_mask = (columns >= lengths)[:, None, None]

    def pack(self, x: Values) -> Values:
        if self.is_full or x is None:
            return x
        rows = torch.as_tensor(x).expand(*self.shape, *x.shape[2:])
        return rows.flatten(0, 1).index_select(0, self.real)[None]

    def unpack(self, x: Shaped[Tensor, "1 tokens width"]) -> Shaped[Tensor, "batch len width"]:
        """With zeros where the padding was."""
        if self.is_full:
            return x
        rows = x.new_zeros(self.shape.numel(), x.shape[2])
        return rows.index_copy_(0, self.real, x[0]).unflatten(0, self.shape)

    def to_aligned(self, x: Values) -> Values:
        if self.is_full or x is None:
            return x
        return x[0].index_select(0, self.spread.flatten()).unflatten(0, self.spread.shape)

    def from_aligned(self, x: PerQuery) -> PerQuery:
        return x if self.is_full else x.flatten(0, 1).index_select(0, self.aligned)[None]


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
        inputs.check_product_dtype(dtype)
        nn.Module.__init__(self)
        config = model.requires_grad_(False).config
        self.config, self.products = config, dtype
        for stack in config.stacks:
            setattr(self, stack, getattr(model, stack))
            for layer in getattr(self, stack).layers:
                for attention in attentions(layer):
                    attention.kernel = FastKernel(attention.kernel, config)
                for module in [*layer.modules()]:
                    _tune_linear_maps(module, config, dtype)
        if config.has_decoder:
            output: Any = model.output
            weight = output.tokens.weight if isinstance(output, TiedOutput) else output.weight
            self.output = FastLinear(weight, output.bias, dtype)
        self.eval()

    def encode(self, src: Tensor, *, src_padding: Any = None, src_types: Any = None) -> Tensor:
        inputs.check_source(self.config, peek, src, src_padding, src_types)
        padding = padding_mask(src, self.config.src_pad_id, src_padding)
        source, positions = Packing(padding), count_positions(padding, self.config)
        encoder = _packed(self.encoder, source, source, causal=False)
        src, positions, src_types = map(source.pack, (src, positions, src_types))
        return without_gradient(source.unpack(encoder(src, source.mask, positions, src_types)))

    def decode(
        self,
        tgt: Tensor,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
    ) -> Tensor:
        inputs.check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        inputs.check_memory(self.config, tgt, memory, src_mask)
        padding = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        target, positions = Packing(padding), count_positions(padding, self.config, tgt_positions)
        source = target if src_mask is None else Packing(src_mask)
        decoder = _packed(self.decoder, target, source, causal=True)
        tgt, positions = map(target.pack, (tgt, positions))
        memory = None if memory is None else source.pack(memory.as_subclass(Tensor).detach())
        states = decoder(tgt, target.mask, positions, memory, source.mask)
        return without_gradient(target.unpack(self.predict(states)))

    def trace(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("be traced")

    def to_weights(self) -> NoReturn:
        inputs.refuse_when_tuned("give its weights back")

    def parameters(self, recurse: bool = True) -> NoReturn:
        inputs.refuse_when_tuned("be differentiated")

    def train(self, mode: bool = True) -> Self:
        return inputs.refuse_when_tuned("be trained") if mode else super().train(False)


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference, on the model's device. A tuned one is returned.

    With `dtype="bfloat16"` the linear maps multiply in that, and the result no longer agrees to
    float32's tolerance.
    """
    if isinstance(model, FastTransformer):
        inputs.check_tuned_alike(model.products, dtype)
        return model
    return FastTransformer(copy.deepcopy(model), dtype)


def _tune_linear_maps(module: nn.Module, config: TransformerConfig, dtype: str | None) -> None:
    """Replace a module's own. The one before a feed-forward layer's activation takes that over."""
    activated = None
    if isinstance(module, FeedForward):
        activated = "gate" if config.gated_feed_forward else "hidden"
        module.activation = nn.Identity()
    for name, part in [*module.named_children()]:
        if isinstance(part, nn.Linear):
            activation = config.activation if name == activated else None
            setattr(module, name, FastLinear(part.weight, part.bias, dtype, activation))


def _packed(stack: Any, own: Packing, source: Packing, causal: bool) -> Any:
    """The stack, for the tokens of one call."""
    within, across = (
        partial(PackedKernel, own, own, causal),
        partial(PackedKernel, own, source, False),
    )
    layers = [with_kernels(x, self_attention=within, cross_attention=across) for x in stack.layers]
    return replaced(stack, layers=layers)


def _indices(chosen: Bool[Tensor, "batch len"]) -> Integer[Tensor, " tokens"]:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = chosen.flatten().nonzero()[:, 0]
    return indices if len(indices) else indices.new_zeros(1)
