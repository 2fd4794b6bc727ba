"""Timing models fairly: one process each, the same work, and a checked output before any time."""

from triptych.benchmarking.bench import bench
from triptych.benchmarking.plots import plot_results
from triptych.benchmarking.results import Results, load_results

__all__ = ["Results", "bench", "load_results", "plot_results"]
