"""The tuned path: the readable model, with faster leaves in place of its linear maps and kernels.

- Padding is taken out, so that only the mixers ever see the batch as rows.
- Attention never holds all of its scores, so memory grows linearly with length.
- BLAS gets one large product for the linear maps of an input, and what follows it happens in place.
"""

from impl_numpy.fast.model import FastTransformer, optimize

__all__ = ["FastTransformer", "optimize"]
