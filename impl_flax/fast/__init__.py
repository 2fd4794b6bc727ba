"""The tuned path: the readable model, with faster leaves in place of its linear maps and kernels.

- Padding is taken out, so that only the mixers ever see the batch as rows.
- Attention never holds all of its scores, so memory grows linearly with length.
- One layer is compiled, for sizes rounded up to one of a few, and serves all that are like it.
"""

from impl_flax.fast.model import FastTransformer, optimize

__all__ = ["FastTransformer", "optimize"]
