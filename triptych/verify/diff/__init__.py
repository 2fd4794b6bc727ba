"""Comparing any two models on their own weights, down to the line where they part.

`api` takes each of the `sides` through `capturing`, and hands both `captures` to `comparison`. That
runs the stages in order: `pairing`, `judging`, `lines/`, `describing`, `weights/` and `gradients`.
Each stage fills in a part of the `result`.
"""

from triptych.verify.diff.api import assert_same, capture, diff
from triptych.verify.diff.cache.check import check_cache

__all__ = ["assert_same", "capture", "check_cache", "diff"]
