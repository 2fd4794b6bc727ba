"""The three implementations side by side: as a page to share, and in the terminal."""

from triptych.page.difference import report_diff
from triptych.page.listing import show
from triptych.page.writing import report

__all__ = ["report", "report_diff", "show"]
