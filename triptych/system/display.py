"""A base for results, so that one description serves the terminal, `print` and notebooks."""

import io
from abc import ABC, abstractmethod
from html import escape
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.protocol import rich_cast
from rich.style import Style
from rich.table import Table
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from triptych.system.terminal import console

# A notebook does not say whether it is light or dark, so these read on both.
_COLOURS = [
    (128, 128, 128),
    (222, 60, 60),
    (38, 146, 78),
    (176, 122, 12),
    (58, 124, 228),
    (164, 92, 222),
    (18, 142, 162),
    (128, 128, 128),
]
_THEME = TerminalTheme((255, 255, 255), (128, 128, 128), _COLOURS)
_CELL = "white-space:pre-wrap;vertical-align:top;padding:.15em .7em"


class Displayable(ABC):
    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""

    @abstractmethod
    def __rich__(self) -> RenderableType:
        """Tables and text."""

    def __repr__(self) -> str:
        return _plain(self)

    def _repr_html_(self) -> str:
        return to_html(self)


def to_html(renderable: RenderableType) -> str:
    """What the terminal would show, with its tables as HTML tables and all text escaped."""
    # The classes keep Jupyter from reading the text between two dollar signs as TeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{_block(renderable)}</div>'


def _block(renderable: RenderableType) -> str:
    renderable = rich_cast(renderable)
    if isinstance(renderable, Group):
        return "".join(map(_block, renderable.renderables))
    if isinstance(renderable, Padding):
        inside = _block(renderable.renderable)
        return f'<div style="padding:{renderable.top}em 0 0 {renderable.left}ch">{inside}</div>'
    if isinstance(renderable, Table):
        return _table(renderable)
    if isinstance(renderable, Text | str):
        return f'<div style="white-space:pre-wrap">{_inline(renderable) or " "}</div>'
    return f"<pre>{escape(_plain(renderable))}</pre>"


def _table(table: Table) -> str:
    def row(tag: str, cells: list[RenderableType], style: Style | str | None = None) -> str:
        parts = [
            f'<{tag} style="text-align:{column.justify};{_CELL};{_css(column.style)}">'
            f"{_inline(cell) if isinstance(cell, Text | str) else _block(cell)}</{tag}>"
            for column, cell in zip(table.columns, cells, strict=True)
        ]
        return f'<tr style="{_css(style)}">{"".join(parts)}</tr>'

    head = row("th", [column.header for column in table.columns]) if table.show_header else ""
    rows = zip(table.rows, *(column.cells for column in table.columns), strict=True)
    body = "".join(row("td", cells, about.style) for about, *cells in rows)
    above, below = (_block(text) if text else "" for text in (table.title, table.caption))
    inside = f"<thead>{head}</thead><tbody>{body}</tbody>"
    return f'{above}<table style="margin-left:0">{inside}</table>{below}'


def _inline(text: Text | str) -> str:
    if isinstance(text, str):
        return escape(text)
    # A text without spans renders without its own style.
    runs = ((escape(x.text), _css(x.style or text.style)) for x in text.render(console()))
    return "".join(f'<span style="{css}">{run}</span>' if css else run for run, css in runs)


def _css(style: Style | str | None) -> str:
    style = style if isinstance(style, Style) else Style.parse(style or "none")
    return style.get_html_style(_THEME) if not style.dim else "opacity:.7"


def _plain(renderable: RenderableType) -> str:
    text = io.StringIO()
    console(file=text, width=80, force_jupyter=False, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
