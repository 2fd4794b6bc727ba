"""`show`: the lesson on one concept, for a terminal or a notebook."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.rule import Rule
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from triptych.course.experiments import EXPERIMENTS, run_experiment
from triptych.models.running.backends import LABELS
from triptych.page.alignment import Aligned, aliases_in, align
from triptych.page.concepts import CONCEPTS, Concept, find_concept
from triptych.page.equations import typeset
from triptych.page.excerpts import Line
from triptych.system.display import Displayable, to_html
from triptych.system.terminal import heading, table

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
    experiment: Displayable | None

    def to_dict(self) -> dict[str, object]:
        return {
            "concept": self.concept.name,
            **self.concept.model_dump(include={"title", "problem", "summary", "paper"}),
            "experiment": self.experiment and self.experiment.to_dict(),
            "equations": [typeset(equation.tex).text for equation in self.concept.equations],
            "implementations": {
                impl: {
                    "note": " ".join(filter(None, (x.notes.get(impl) for x in self.concept.code))),
                    "code": [
                        asdict(x.excerpts[impl]) for x in self.definitions if impl in x.excerpts
                    ],
                }
                for impl in LABELS
            },
        }

    def __rich__(self) -> RenderableType:
        return self._around(_ByWidth(self._columns(), Group(*self._stacked())))

    def _repr_html_(self) -> str:
        return f'<div style="font-family:monospace">{to_html(self._around(self._columns()))}</div>'

    def _around(self, code: RenderableType) -> Group:
        experiment = (heading("An experiment"), self.experiment) if self.experiment else ()
        return Group(*self._introduction(), code, *experiment)

    def _introduction(self) -> Iterator[Text]:
        concept = self.concept
        yield Text(concept.title, style="bold")
        yield Text(f"{concept.problem} {concept.summary} {concept.paper}".strip() + "\n")
        for equation in self.concept.equations:
            yield Text.assemble((f"  {equation.label}: ", "dim"), typeset(equation.tex).text)
        yield Text()

    def _columns(self) -> Table:
        columns = Table(box=box.MINIMAL, show_edge=False, pad_edge=False, expand=True)
        for impl, label in LABELS.items():
            columns.add_column(Text(label, style=_HEADERS[impl]), ratio=1, overflow="fold")
        aliases = aliases_in(self.definitions).values()
        if any(aliases):
            columns.add_row(*(Group(*map(_code, lines)) for lines in aliases), end_section=True)
        for code, aligned in zip(self.concept.code, self.definitions, strict=True):
            columns.add_row(*(_place(aligned, impl) for impl in LABELS))
            for row in aligned.rows:
                columns.add_row(*(_code(row.lines.get(impl) or Line([])) for impl in LABELS))
            if code.notes:
                columns.add_row()
                columns.add_row(*(_note(code.notes.get(impl, "")) for impl in LABELS))
            columns.add_section()
        return columns

    def _stacked(self) -> Iterator[RenderableType]:
        for impl, aliases in aliases_in(self.definitions).items():
            yield Rule(Text(LABELS[impl], style=_HEADERS[impl]), style="dim", align="left")
            if aliases:
                yield Group(*map(_code, aliases), Text())
            for code, aligned in zip(self.concept.code, self.definitions, strict=True):
                if excerpt := aligned.excerpts.get(impl):
                    yield Group(_place(aligned, impl), *map(_code, excerpt.lines()), Text())
                if note := code.notes.get(impl):
                    yield Group(_note(note), Text())


class Contents(Displayable):
    def to_dict(self) -> dict[str, object]:
        fields = {"title", "aliases", "paper"}
        return {"concepts": {name: x.model_dump(include=fields) for name, x in CONCEPTS.items()}}

    def __rich__(self) -> RenderableType:
        concepts = table("concept", "is", "also called", left=3)
        for concept in CONCEPTS.values():
            concepts.add_row(concept.name, concept.title, ", ".join(concept.aliases))
        return concepts


def show(concept: str | None = None) -> Listing | Contents:
    """One concept: its problem, its equations, its lines in all three, and an experiment.

    `concept` is a name such as "attention", "rope" or "training-step". Without one, the result
    lists them. Print it, or let a notebook display it.
    """
    if concept is None:
        return Contents()
    found = find_concept(concept).keeping(lambda entry: not entry.page_only)
    experiment = run_experiment(found.name) if found.name in EXPERIMENTS else None
    return Listing(found, [align(code.name, code.only) for code in found.code], experiment)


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


def _place(aligned: Aligned, impl: str) -> Text:
    return Text(aligned.excerpts[impl].place if impl in aligned.excerpts else "", style="dim")


def _note(note: str) -> Text:
    return Text.assemble(*((x, "bold" if i % 2 else "") for i, x in enumerate(note.split("`"))))
