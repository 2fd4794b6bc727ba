"""Giving all three implementations the same weights and input, and measuring how they differ."""

from triptych.comparing.compare import compare
from triptych.comparing.result import Comparison

__all__ = ["Comparison", "compare"]
