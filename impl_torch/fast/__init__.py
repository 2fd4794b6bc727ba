"""The tuned path: the readable model, with faster leaves in place of its linear maps and kernels.

- Padding is taken out, so that only the mixers ever see the batch as rows.
- Attention never holds all of its scores, so memory grows linearly with length.
- Matrices that read one input are joined, and packed once: in 16 bits, if that changes nothing.
"""

from impl_torch.fast.model import FastTransformer, optimize

__all__ = ["FastTransformer", "optimize"]
