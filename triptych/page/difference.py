"""The answer of `diff` as one page, or as Markdown, to attach to a pull request."""

import math
import os
import platform
import re
import sys
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path

from triptych.page.page import environment
from triptych.page.writing import check_output
from triptych.system.atomic import replace_file
from triptych.system.terminal import printable
from triptych.verify.diff.lines.depth import Depth
from triptych.verify.diff.result import Difference, figure
from triptych_specs.errors import InputError

_LIBRARIES = ("triptych", "numpy", "torch", "jax", "flax", "equinox", "mlx", "transformers")
_MARK = "<!-- Written by triptych diff -->"
# Text that follows the footer is the user's, such as the rest of a pull request.
_OURS = re.compile(
    rb"(<!doctype html>\n)?%b.*Written by \S*triptych diff\S* on [^\n]*\s*(</\w+>\s*)*\Z"
    % _MARK.encode(),
    re.DOTALL,
)
_COLUMNS = 40


def report_diff(
    result: Difference, output: str | os.PathLike[str], title: str = "A port against its original"
) -> None:
    """Write what `diff` found as one self-contained page (.html), or as Markdown (.md)."""
    if not isinstance(result, Difference):
        raise InputError(f"expected the answer of diff, not {type(result).__name__}")
    path = check_diff_output(output)
    versions = [f"{name} {version(name)}" for name in _LIBRARIES if name in sys.modules]
    made = f"on {date.today()}, with Python {platform.python_version()}, {', '.join(versions)}."
    if path.suffix.lower() == ".md":
        text = _markdown(result, title, made)
    else:
        template = environment().get_template("difference.html")
        text = template.render(result=result, title=title, made=made)
    replace_file(path, text.encode())


def check_diff_output(output: str | os.PathLike[str]) -> Path:
    path = Path(output).expanduser()
    check_output(path, (".html", ".md", ".htm"), _OURS)
    return path


def _markdown(result: Difference, title: str, made: str) -> str:
    blocks = [_MARK, f"### {_escaped(title)}", f"**{_escaped(result.verdict)}**"]
    if len(result.trials) == 1:
        blocks.append(f"Inputs: {_escaped(result.trials[0].inputs or 'none')}.")
    if details := repr(result).partition("\n\n")[2]:
        blocks.append(_fenced(details))
    if result.depth:
        legend = (
            "The error (`*`) against depth, on a log scale. Rounding explains the band (`=`). It "
            "is a mean over sorted elements, which shows less than the verdict's worst token."
        )
        blocks += [legend, _fenced("\n".join(_bars(result.depth)))]
    return "\n\n".join([*blocks, f"Written by `triptych diff` {made}\n"])


def _bars(depth: Sequence[Depth]) -> list[str]:
    figures = [x for point in depth for x in (point.error, point.rounding) if 0 < x < math.inf]
    low, high = math.log(min(figures) / 2), math.log(max(figures))

    def column(value: float) -> int:
        share = (math.log(value) - low) / (high - low) if value else 0
        return round(min(share, 1) * _COLUMNS)

    rows = []
    for point in depth:
        band, at = ("=" * (column(point.rounding) + 1)).ljust(_COLUMNS + 1), column(point.error)
        rows.append(
            f"{band[:at]}*{band[at + 1 :]} {figure(point.error):8} {printable(point.place)}"
        )
    return rows


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>#|~&$@]", r"\\\g<0>", printable(text))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
