"""Comparing any two models on their own weights, down to the line where they part.

Each stage imports only those after it:

- `api` finds the two `sides`, and has `trials` choose `inputs` if none were given.
- `comparison` has `capturing` run each side, and `outputs` pair and judge what they returned.
- If that differs, `ties` tries whether a near tie explains it. Otherwise `lines/` or `dumps` find
  where they part, and `describing`, `causes` and `weights/` say how. `gradients` comes last.
- The answer is a `result`.
"""

from triptych.verify.diff.api import assert_same, capture, diff
from triptych.verify.diff.cache.check import check_cache

__all__ = ["assert_same", "capture", "check_cache", "diff"]
