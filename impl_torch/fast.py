"""The tuned path: the readable stacks and layers, with faster parts put in.

- Padding is taken out, so that only attention ever sees the batch as rows.
- Attention never holds all of its scores, so memory grows linearly with length.
- Matrices are packed once into the layout that oneDNN multiplies fastest.
"""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from impl_torch import onednn
from impl_torch.attention import MultiHeadAttention, PerKey, PerQuery
from impl_torch.embeddings import Embedding, TiedOutput, sinusoids
from impl_torch.layers import ACTIVATIONS, FeedForward, States
from impl_torch.masks import Mask
from impl_torch.model import Transformer, padding_mask, peek
from triptych_specs.inputs import check_memory, check_product_dtype, check_source, check_target

Rows = Shaped[Tensor, "batch len ..."]
Packed = Shaped[Tensor, "1 tokens ..."]

_LARGEST_TABLE = 1 << 23


class Packing:
    """Moves a batch's real tokens between its rows and one long row without padding."""

    def __init__(self, padding: Bool[Tensor, "batch len"]) -> None:
        self.shape, self.is_full = padding.shape, not padding.any()
        lengths = (~padding).sum(dim=1, keepdim=True)
        columns = torch.arange(max(int(lengths.max()), 1), device=padding.device)
        # For attention, each row's tokens move to its start: then padding is always in the future.
        self.visible = columns < lengths
        self.real, self.aligned = _indices(~padding), _indices(self.visible)
        starts = lengths.cumsum(dim=0) - lengths
        self.spread = (starts + columns).clamp(max=len(self.real) - 1).flatten()
        self.positions = (self.real % self.shape[1])[None]

    def pack(self, x: Rows) -> Packed:
        return self._take(x.flatten(0, 1), self.real)[None]

    def unpack(self, x: Packed) -> Rows:
        """With zeros where the padding was."""
        if self.is_full:
            return x[0].unflatten(0, self.shape)
        rows = x.new_zeros(self.shape.numel(), *x.shape[2:])
        return rows.index_copy_(0, self.real, x[0]).unflatten(0, self.shape)

    def to_aligned(self, x: Packed) -> Rows:
        return self._take(x[0], self.spread).unflatten(0, self.visible.shape)

    def from_aligned(self, x: Rows) -> Packed:
        return self._take(x.flatten(0, 1), self.aligned)[None]

    def _take(self, x: Tensor, indices: Tensor) -> Tensor:
        return x if self.is_full else x.index_select(0, indices)


class Layout(NamedTuple):
    """Goes through the readable layers in place of a mask."""

    queries: Packing
    keys: Packing
    causal: bool = False


class FastLinear(nn.Module):
    """A linear map and, optionally, the activation after it."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: str | None, activation: str | None = None
    ) -> None:
        super().__init__()
        self.dtype = getattr(torch, dtype) if dtype else weight.dtype
        self.activation = activation
        self.is_packed = weight.is_cpu and onednn.works(self.dtype)
        weight = weight.detach().to(self.dtype)
        self.weight = onednn.pack(weight) if self.is_packed else weight
        self.bias = None if bias is None else bias.detach().to(self.dtype)

    def forward(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        factors = x.to(self.dtype), self.weight, self.bias
        if self.is_packed:
            return onednn.linear(*factors, self.activation).to(x.dtype)
        y = F.linear(*factors).to(x.dtype)
        return y if self.activation is None else ACTIVATIONS[self.activation](y)


class FastFeedForward(nn.Module):
    def __init__(self, readable: FeedForward, dtype: str | None) -> None:
        super().__init__()
        hidden, output = readable.hidden, readable.output
        self.hidden = FastLinear(hidden.weight, hidden.bias, dtype, readable.activation)
        self.output = FastLinear(output.weight, output.bias, dtype)

    def forward(self, x: States, record: object = None) -> States:
        return self.output(self.hidden(x))


class FastAttention(MultiHeadAttention):
    def __init__(self, readable: MultiHeadAttention, dtype: str | None) -> None:
        nn.Module.__init__(self)
        self.num_heads = readable.num_heads
        for name in ("query", "key", "value", "output"):
            linear = getattr(readable, name)
            setattr(self, name, FastLinear(linear.weight, linear.bias, dtype))

    def forward(self, x: Packed, source: Packed, mask: Any, record: object = None) -> Packed:
        queries, keys, causal = mask
        query = queries.to_aligned(self.split_heads(self.query(x)))
        key, value = map(keys.to_aligned, self.project(source))
        visible = None if causal or keys.is_full else keys.visible[:, None, None, :]
        heads = queries.from_aligned(_attention(query, key, value, visible, causal))
        return self.output(heads.reshape(x.shape))

    def attend(
        self, x: States, key: PerKey, value: PerKey, mask: Mask, record: object = None
    ) -> States:
        """For the cache, whose rows are not packed."""
        heads = _attention(self.split_heads(self.query(x)), key, value, ~mask, causal=False)
        return self.output(heads.reshape(x.shape))


class FastTransformer:
    """Called like a `Transformer`, for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a layer at a time, so that the weights are never held twice."""
        check_product_dtype(dtype)
        self.config = model.eval().requires_grad_(False).config
        for stack in self.config.stacks:
            for layer in getattr(model, stack).layers:
                for name, part in list(layer.named_children()):
                    if isinstance(part, MultiHeadAttention):
                        setattr(layer, name, FastAttention(part, dtype))
                layer.feed_forward = FastFeedForward(layer.feed_forward, dtype)
            _tabulate(getattr(model, stack).embedding)
            setattr(self, stack, getattr(model, stack))
        if self.config.has_decoder:
            output = model.output
            weight = output.tokens.weight if isinstance(output, TiedOutput) else output.weight
            self.output = FastLinear(weight, output.bias, dtype)

    encoder: nn.Module
    decoder: nn.Module
    __call__ = Transformer.forward

    @torch.no_grad()
    def encode(
        self, src: Rows, *, src_padding: Any = None, src_types: Any = None, record: object = None
    ) -> States:
        check_source(self.config, peek, src, src_padding, src_types)
        source = Packing(padding_mask(src, self.config.src_pad_id, src_padding)[:, 0, 0])
        ids = source.pack(torch.as_tensor(src))
        types = None if src_types is None else source.pack(torch.as_tensor(src_types))
        return source.unpack(self.encoder(ids, Layout(source, source), source.positions, types))

    @torch.no_grad()
    def decode(
        self,
        tgt: Rows,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
        record: object = None,
    ) -> Float[Tensor, "batch tgt_len vocab"]:
        check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        check_memory(self.config, tgt, memory, src_mask)
        target = Packing(padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)[:, 0, 0])
        ids, positions, cross = target.pack(torch.as_tensor(tgt)), target.positions, None
        if tgt_positions is not None:
            positions = target.pack(torch.as_tensor(tgt_positions))
        if memory is not None:
            source = Packing(src_mask[:, 0, 0])
            memory, cross = source.pack(memory), Layout(target, source)
        x = self.decoder(ids, Layout(target, target, causal=True), memory, cross, positions)
        return target.unpack(self.output(x))


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference, on the model's device.

    With `dtype="bfloat16"` the linear maps multiply in that, and the result no longer agrees to
    float32's tolerance.
    """
    return FastTransformer(copy.deepcopy(model), dtype)


def _tabulate(embedding: Embedding) -> None:
    """Compute the sinusoids once and not for every token of every call, if the table is small."""
    config, tokens = embedding.config, embedding.tokens.weight
    if embedding.positions is None and config.max_len * config.d_model <= _LARGEST_TABLE:
        positions = torch.arange(-config.position_offset, config.max_len, device=tokens.device)
        table = sinusoids(positions[None], config)[0].to(tokens.dtype)
        embedding.positions = nn.Embedding.from_pretrained(table)


def _attention(
    query: PerQuery, key: PerKey, value: PerKey, visible: Mask | None, causal: bool
) -> PerQuery:
    """PyTorch's kernel works in blocks, gives a blind query zeros, and reads True as visible."""
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    heads = F.scaled_dot_product_attention(query, key, value, visible, is_causal=causal)
    return heads.swapaxes(1, 2)


def _indices(chosen: Bool[Tensor, "batch len"]) -> Tensor:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = chosen.flatten().nonzero()[:, 0]
    return indices if len(indices) else indices.new_zeros(1)
