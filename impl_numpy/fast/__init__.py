"""The tuned path: the readable stacks and layers, with faster linear maps and a faster kernel.

- Padding is taken out, so that only attention's kernel ever sees the batch as rows.
- The kernel never holds all of its scores, so memory grows linearly with length.
- BLAS gets one large product for the linear maps of an input, and what follows it happens in place.
"""

from impl_numpy.fast.model import FastTransformer, optimize

__all__ = ["FastTransformer", "optimize"]
