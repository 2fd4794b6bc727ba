"""The tuned path: the readable stacks and layers, with faster linear maps and a faster kernel.

- Padding is taken out, so that only attention's kernel ever sees the batch as rows.
- The kernel never holds all of its scores, so memory grows linearly with length.
- One layer is compiled, for sizes rounded up to one of a few, and serves all that are like it.
"""

from impl_flax.fast.model import FastTransformer, optimize

__all__ = ["FastTransformer", "optimize"]
