"""Parameters, shapes, FLOPs and memory, from closed forms: no framework is imported."""

from triptych.counting.count import Count, count

__all__ = ["Count", "count"]
