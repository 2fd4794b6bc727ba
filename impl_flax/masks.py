"""Masks say which keys a query may not see. They are boolean, and True means hidden."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Integer

from triptych_specs.inputs import check_rank

Mask = Bool[Array, "#batch 1 #queries keys"]


def create_padding_mask(
    seq: Integer[Array, "batch len"], pad_token_id: int | None = 0
) -> Bool[Array, "batch 1 1 len"]:
    """Hide the padding from every head and query. With None, no id means padding."""
    seq = jnp.asarray(seq)
    check_rank("seq", seq)
    if pad_token_id is None:
        return jnp.zeros_like(seq, dtype=bool)[:, None, None, :]
    return (seq.astype(int) == pad_token_id)[:, None, None, :]


def create_future_mask(
    size: int, device: jax.Device | jax.sharding.Sharding | None = None
) -> Bool[Array, "1 1 size size"]:
    """Hide from each query the keys that come after it (section 3.2.3)."""
    position = jnp.arange(size, device=device)
    return (position[None, :] > position[:, None])[None, None]


def hide_future(padding: Bool[Array, "batch 1 1 len"]) -> Bool[Array, "batch 1 len len"]:
    """The decoder's mask: a key is hidden if it is padding, or comes after the query."""
    return padding | create_future_mask(padding.shape[-1])


def create_masks(
    src: Integer[Array, "batch src_len"],
    tgt: Integer[Array, "batch tgt_len"],
    src_pad_id: int | None = 0,
    tgt_pad_id: int | None = 0,
) -> tuple[Bool[Array, "batch 1 1 src_len"], Bool[Array, "batch 1 tgt_len tgt_len"]]:
    """The source's mask (padding) and the target's (padding or future)."""
    return create_padding_mask(src, src_pad_id), hide_future(create_padding_mask(tgt, tgt_pad_id))


def padding_mask(
    ids: Integer[Array, "batch len"], pad_id: int | None, padding: Bool[Array, "batch len"] | None
) -> Bool[Array, "batch 1 1 len"]:
    """The mask for a call: from `padding` if that was given, else from the pad id."""
    if padding is None:
        return create_padding_mask(ids, pad_id)
    return padding[:, None, None, :]
