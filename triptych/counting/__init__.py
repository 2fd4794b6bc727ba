"""Parameters, shapes, FLOPs and memory. Our own models are counted with no framework imported."""

from triptych.counting.count import Count, count
from triptych.counting.several import Counts, count_all

__all__ = ["Count", "Counts", "count", "count_all"]
