"""What a diff found, and how it is shown."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from triptych.system.display import Displayable
from triptych.system.terminal import printable
from triptych.verify.diff.lines.divergence import Divergence
from triptych.verify.recording.values import Value
from triptych_specs.errors import first_few

_MOST_SUSPECTS = 3
_UNCOVERED = {
    "ambiguous": "it is not clear which output is which",
    "unpaired": "one returns more than the other",
    "empty": "an output has nothing to compare",
}


@dataclass(frozen=True)
class Location:
    """One value, and where it was computed. `module` is a module's path or a chain of calls."""

    file: str
    line: int
    source: str
    module: str
    callers: tuple[str, ...]
    operation: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, value: Value) -> "Location":
        return cls(
            **asdict(value.place), operation=value.operation, shape=value.shape, dtype=value.dtype
        )


@dataclass(frozen=True)
class Locations:
    original: Location
    port: Location


@dataclass(frozen=True)
class Pattern:
    """What a difference looks like."""

    kind: str
    text: str


@dataclass(frozen=True)
class WeightNote:
    """`suspect` says that it bears on the first difference. The others are mere facts."""

    kind: str
    original: str | None
    port: str | None
    detail: str = ""
    suspect: bool = False


@dataclass(frozen=True)
class Gradients:
    ok: bool
    error: float  # against the largest gradient of the model
    tolerance: float
    compared: int
    differing: tuple[str, ...]  # by the port's names, nearest to the output first


@dataclass(frozen=True, repr=False)
class Difference(Displayable):
    """The answer of `diff`. `error` is that of the worst token of the worst output.

    If the outputs agree and the gradients do not, `last` and `first` are of the backward pass.
    """

    ok: bool
    error: float
    tolerance: float
    precision: str
    output: str  # the name of the worst output, or "" if there is only one
    outputs_agree: bool
    gradual: bool = (
        False  # the error passed because it builds up, and `tolerance` is no more than it
    )
    last: Locations | None = None
    first: Locations | None = None
    patterns: tuple[Pattern, ...] = ()
    weights: tuple[WeightNote, ...] = ()
    gradients: Gradients | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"weights": [asdict(n) for n in self.weights if n.kind != "same"]}

    def __rich__(self) -> RenderableType:
        return Group(
            Text(self._verdict(), style="bold green" if self.ok else "bold red"), *self.details()
        )

    def details(self) -> Iterator[RenderableType]:
        where = "" if not self.outputs_agree else " in the backward pass"
        if self.last:
            yield Text(f"\nLast values that agree{where}", style="bold")
            yield from both_sides(self.last, brief=True)
        if self.first:
            yield Text(f"\nFirst values that differ{where}", style="bold")
            yield from both_sides(self.first, brief=False)
        if self.patterns:
            yield Text("\nWhat it looks like", style="bold")
            yield from (indented(pattern.text) for pattern in self.patterns)
        if self.weights:
            counts = Counter(note.kind for note in self.weights if not note.suspect)
            summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
            yield Text.assemble(("\nWeights", "bold"), f": {summary}" if summary else "")
            yield from map(indented, self._suspects())
            for kind in ("never used", "unpaired"):
                plain = [note for note in self.weights if note.kind == kind and not note.suspect]
                names = [note.port or f"the original's {note.original}" for note in plain]
                yield from [indented(f"{kind}: {first_few(names)}.", style="dim")] if names else ()
        if self.notes:
            yield Text("")
            yield from (Text(printable(note)) for note in self.notes)

    def _verdict(self) -> str:
        where = f" in output {printable(self.output)!r}" if self.output else ""
        allowed = f"where {self.precision} allows {figure(self.tolerance)}"
        if self.gradual:
            allowed = "which builds up as rounding does, and comes from no one step"
        error, backward = f"the error is {figure(self.error)}", self.gradients
        kinds = [pattern.kind for pattern in self.patterns]
        if "random" in kinds:
            return "The models do not agree: an output is random between calls."
        is_rest_right = self.error <= self.tolerance
        if kinds and kinds[0] in _UNCOVERED and (is_rest_right or not self.first):
            rest = f" In the rest, {error}, {allowed}." if is_rest_right else ""
            return f"The models do not agree: {_UNCOVERED[kinds[0]]}.{rest}"
        if math.isinf(self.error):
            return f"The models do not agree{where}."
        if not self.outputs_agree:
            return f"The models do not agree{where}: {error}, {allowed}."
        if backward is None and not self.tolerance:
            return "The models agree: their whole numbers are the same."
        if backward is None:
            return f"The models agree: {error}{where}, {allowed}."
        if backward.ok:
            gradients = f"{figure(backward.error)} over {backward.compared} gradients"
            return f"The models agree, and so do their gradients: {error}, and {gradients}."
        which = f"{figure(backward.error)}, in {printable(first_few(backward.differing, 2))}"
        return f"The outputs agree, but the gradients do not: their error is {which}."

    def _suspects(self) -> Iterator[str]:
        suspects = [note for note in self.weights if note.suspect]
        for note in suspects[:_MOST_SUSPECTS]:
            name = (
                f"{note.port} (the original's {note.original})"
                if note.port
                else f"the original's {note.original}"
            )
            yield f"{note.kind}: {name} {note.detail}."
        if len(suspects) > _MOST_SUSPECTS:
            yield f"{len(suspects) - _MOST_SUSPECTS} more are in `weights`."


def located(divergence: Divergence | None) -> tuple[Locations | None, Locations | None]:
    """The last values that agree, and the first that do not."""
    if divergence is None:
        return None, None

    def both(mine: int, theirs: int) -> Locations:
        values = divergence.original.values[mine], divergence.port.values[theirs]
        return Locations(*map(Location.of, values))

    last = divergence.port.last_agreeing(divergence.first_port)
    first = both(divergence.first_original, divergence.first_port)
    return both(*last[::-1]) if last else None, first


def figure(value: float) -> str:
    return f"{value:.2g}".replace("e-0", "e-").replace("e+0", "e")


def indented(text: str, depth: int = 2, style: str = "") -> RenderableType:
    return Padding(Text(printable(text), style=style), (0, 0, 0, depth), expand=False)


def both_sides(
    locations: Locations, brief: bool, names: tuple[str, str] = ("original", "port")
) -> Iterator[RenderableType]:
    for side, at in zip(names, (locations.original, locations.port), strict=True):
        module = f" in {at.module}" if at.module else ""
        place = f"{_short(at.file)}:{at.line}{module}" if at.file else "the input"
        yield indented(f"{side:9} {place}")
        if at.source:
            yield indented(at.source, 12, "" if brief else "cyan")
        if not brief:
            called = f", called from {_short(at.callers[0])}" if at.callers else ""
            yield indented(f"{at.dtype} {at.shape}{called}", 12, "dim")


def _short(file: str) -> str:
    """Relative to the working folder if it lies there, and otherwise by its name."""
    path = Path(file).absolute()
    is_near = path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
    return str(path.relative_to(Path.cwd())) if is_near else path.name
