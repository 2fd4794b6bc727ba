"""The three implementations side by side: as a page to share, and in the terminal."""

from triptych.reporting.listing import show
from triptych.reporting.writing import report

__all__ = ["report", "show"]
