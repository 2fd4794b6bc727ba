"""Giving all three implementations the same weights and input, and measuring how they differ."""

from triptych.verify.compare.compare import Comparison, compare

__all__ = ["Comparison", "compare"]
