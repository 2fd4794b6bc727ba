"""Giving all three implementations the same weights and input, and measuring how they differ."""

from triptych.verify.compare.compare import compare
from triptych.verify.compare.result import Comparison

__all__ = ["Comparison", "compare"]
