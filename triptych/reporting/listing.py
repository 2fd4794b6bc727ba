"""`show`: one concept's three versions, for a terminal or a notebook."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.rule import Rule
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from triptych.output.display import Displayable, to_html
from triptych.reporting.alignment import Aligned, align
from triptych.reporting.concepts import Concept, find_concept
from triptych.reporting.equations import typeset
from triptych.reporting.excerpts import Line
from triptych.running.backends import LABELS

SIDE_BY_SIDE_WIDTH = 140

_HEADERS = {"torch": "bold red", "flax": "bold magenta", "numpy": "bold cyan"}
_STYLES = {
    "comment": "dim",
    "string": "green",
    "number": "yellow",
    "keyword": "blue",
    "name": "bold",
}
_HANG = 4


@dataclass(frozen=True, repr=False)
class Listing(Displayable):
    concept: Concept
    definitions: list[Aligned]

    def to_dict(self) -> dict[str, Any]:
        return {
            "concept": self.concept.name,
            "equations": [typeset(equation.tex).text for equation in self.concept.equations],
            "implementations": {
                impl: {"note": note, "code": [asdict(x.excerpts[impl]) for x in self.definitions]}
                for impl, note in self.concept.notes.items()
            },
        }

    def __rich__(self) -> RenderableType:
        return Group(*self._introduction(), _ByWidth(self._columns(), Group(*self._stacked())))

    def _repr_html_(self) -> str:
        page = to_html(Group(*self._introduction(), self._columns()))
        return f'<div style="font-family:monospace">{page}</div>'

    def _introduction(self) -> Iterator[Text]:
        yield Text(self.concept.title, style="bold")
        yield Text(f"{self.concept.summary}\n")
        for equation in self.concept.equations:
            yield Text.assemble((f"  {equation.label}: ", "dim"), typeset(equation.tex).text)
        yield Text()

    def _columns(self) -> Table:
        table = Table(box=box.MINIMAL, show_edge=False, pad_edge=False, expand=True)
        for impl, label in LABELS.items():
            table.add_column(Text(label, style=_HEADERS[impl]), ratio=1, overflow="fold")
        for aligned in self.definitions:
            table.add_row(*(Text(x.place, style="dim") for x in aligned.excerpts.values()))
            for row in aligned.rows:
                table.add_row(*(_code(line) if line else "" for line in row.lines.values()))
            table.add_section()
        table.add_row(*(_note(self.concept.notes[impl]) for impl in LABELS))
        return table

    def _stacked(self) -> Iterator[RenderableType]:
        for impl, label in LABELS.items():
            yield Rule(Text(label, style=_HEADERS[impl]), style="dim", align="left")
            for aligned in self.definitions:
                yield Text(aligned.excerpts[impl].place, style="dim")
                yield from map(_code, aligned.excerpts[impl].lines())
                yield Text()
            yield _note(self.concept.notes[impl])
            yield Text()


def show(concept: str) -> Listing:
    """One concept's equations, its source in all three implementations, and how they differ.

    The concepts are masks, positions, attention, feed-forward, layers, model, counting and cache.
    Print the result, or let a notebook display it.
    """
    found = find_concept(concept)
    return Listing(found, [align(definition) for definition in (*found.code, *found.more)])


@dataclass(frozen=True)
class _ByWidth:
    wide: RenderableType
    narrow: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.wide if options.max_width >= SIDE_BY_SIDE_WIDTH else self.narrow


class _CodeLine(Text):
    """Wraps further in than it starts, so that the code keeps its outline."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        width = options.max_width
        margin = min(len(self.plain) - len(self.plain.lstrip()) + _HANG, width // 2)
        first = self.wrap(console, width, overflow="fold")[0]
        yield from first.render(console, end="\n")
        rest = self[len(self.plain) - len(self.plain[len(first) :].lstrip()) :]
        for line in rest.wrap(console, width - margin, overflow="fold") if rest else ():
            yield from Text.assemble(" " * margin, line).render(console, end="\n")


def _code(line: Line) -> Text:
    code = _CodeLine()
    for kind, text in line.runs:
        code.append(text, _STYLES.get(kind))
    return code


def _note(note: str) -> Text:
    return Text.assemble(*((x, "bold" if i % 2 else "") for i, x in enumerate(note.split("`"))))
