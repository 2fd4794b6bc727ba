"""The look that all plots share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
LINE_COLOURS = ("#D55E00", "#009E73", "#0072B2", "#999999", "#CC79A7", "#E69F00")


@contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """In inches. It is made without pyplot, so that it needs no display."""
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    ours = {
        "axes.prop_cycle": cycler(color=LINE_COLOURS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "font.size": 9,
        "legend.frameon": False,
        "svg.fonttype": "none",
        "text.parse_math": False,  # a user's dollar signs stay text
    }
    with style.context(["default", ours]):
        yield Figure(figsize=(width, height), layout="constrained")
