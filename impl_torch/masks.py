"""Masks say which keys a query may not see. They are boolean, and True means hidden."""

import torch
from jaxtyping import Bool, Integer
from torch import Tensor

from triptych_specs.inputs import check_rank

Mask = Bool[Tensor, "#batch 1 #queries keys"]


def create_padding_mask(
    seq: Integer[Tensor, "batch len"], pad_token_id: int | None = 0
) -> Bool[Tensor, "batch 1 1 len"]:
    """Hide the padding from every head and query. With None, no id means padding."""
    seq = torch.as_tensor(seq)
    check_rank("seq", seq)
    if pad_token_id is None:
        return torch.zeros_like(seq, dtype=torch.bool)[:, None, None, :]
    return (seq.long() == pad_token_id)[:, None, None, :]


def create_future_mask(
    size: int, device: torch.device | str | None = None
) -> Bool[Tensor, "1 1 size size"]:
    """Hide from each query the keys that come after it (section 3.2.3)."""
    position = torch.arange(size, device=device)
    return (position[None, :] > position[:, None])[None, None]


def hide_future(padding: Bool[Tensor, "batch 1 1 len"]) -> Bool[Tensor, "batch 1 len len"]:
    """The decoder's mask: a key is hidden if it is padding, or comes after the query."""
    return padding | create_future_mask(padding.shape[-1], padding.device)


def create_masks(
    src: Integer[Tensor, "batch src_len"],
    tgt: Integer[Tensor, "batch tgt_len"],
    src_pad_id: int | None = 0,
    tgt_pad_id: int | None = 0,
) -> tuple[Bool[Tensor, "batch 1 1 src_len"], Bool[Tensor, "batch 1 tgt_len tgt_len"]]:
    """The source's mask (padding) and the target's (padding or future)."""
    return create_padding_mask(src, src_pad_id), hide_future(create_padding_mask(tgt, tgt_pad_id))


def padding_mask(
    ids: Integer[Tensor, "batch len"], pad_id: int | None, padding: Bool[Tensor, "batch len"] | None
) -> Bool[Tensor, "batch 1 1 len"]:
    """The mask for a call: from `padding` if that was given, else from the pad id."""
    if padding is None:
        return create_padding_mask(ids, pad_id)
    return torch.as_tensor(padding)[:, None, None, :]
