"""The tuned path: the readable stacks and layers, with faster linear maps and a faster kernel.

- Padding is taken out, so that only attention's kernel ever sees the batch as rows.
- The kernel never holds all of its scores, so memory grows linearly with length.
- Matrices that read one input are joined, and packed once: in 16 bits, if that changes nothing.
"""

from impl_torch.fast.model import FastTransformer, optimize

__all__ = ["FastTransformer", "optimize"]
