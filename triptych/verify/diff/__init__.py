"""Comparing any two models on their own weights, down to the line where they part."""

from triptych.verify.diff.api import assert_same, capture, diff
from triptych.verify.diff.caches import check_cache

__all__ = ["assert_same", "capture", "check_cache", "diff"]
