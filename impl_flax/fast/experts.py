"""Experts whose weights are stacked once, and of which only the chosen ones are read."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from impl_flax.layers import States
from impl_flax.modern.routing import PerExpert
from impl_flax.primitives import into_blocks

_ROWS_PER_BLOCK = 128  # enough for an efficient product


def stack_experts(experts: Sequence[nnx.Module]) -> nnx.Module:
    """One expert, each of whose weights has a further axis."""
    return jax.tree.map(lambda *weights: jnp.stack(weights), *experts)


def mix_busy_experts(stacked: nnx.Module, x: States, shares: PerExpert, per_token: int) -> States:
    """The loop ends at the last block that is in use, so it cannot be differentiated."""
    count, (shares, chosen) = shares.shape[-1], jax.lax.top_k(shares, per_token)
    size = min(-(-5 * chosen.size // (4 * count)), _ROWS_PER_BLOCK)  # most experts need one block
    blocks, owners, places = into_blocks(x, chosen, count, size)

    def run_block(index: Array, blocks: Array) -> Array:
        expert = jax.tree.map(lambda weights: weights[owners[index]], stacked)
        return blocks.at[index].set(expert(blocks[index][None])[0])

    results = jax.lax.fori_loop(0, (owners < count).sum(), run_block, blocks)
    return (shares[..., None] * results.reshape(-1, x.shape[-1])[places]).sum(axis=-2)
