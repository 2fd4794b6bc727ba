"""What a diff found, and how it is shown."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from triptych.system.display import Displayable
from triptych.system.terminal import printable
from triptych.verify.diff.lines.depth import Depth
from triptych.verify.diff.lines.divergence import Divergence
from triptych.verify.recording.values import Value
from triptych_specs.errors import first_few

_MOST_SUSPECTS, _MOST_LINES = 3, 12
_UNCOVERED = {
    "ambiguous": "it is not clear which output is which",
    "unpaired": "one returns more than the other",
    "no output": "an output is not among the dumped tensors",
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


@dataclass(frozen=True)
class Trial:
    """One kind of input, and whether the port was right on it."""

    name: str = ""
    inputs: str = ""
    outcome: Literal["held", "failed", "not tried"] = "not tried"
    error: float | None = None
    detail: str = ""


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
    gradual: bool = False  # the error passed because it builds up, and is its own `tolerance`
    scope: str = ""  # which tokens were compared, if not all
    near_ties: int = 0  # how many choices were shown to have gone the other way by rounding
    last: Locations | None = None
    first: Locations | None = None
    between: tuple[Location, ...] = ()  # the recorded side's lines between two dumped tensors
    patterns: tuple[Pattern, ...] = ()
    weights: tuple[WeightNote, ...] = ()
    gradients: Gradients | None = None
    trials: tuple[Trial, ...] = ()
    cache: Displayable | None = None  # the answer of `check_cache`
    depth: tuple[Depth, ...] = ()
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, object]:
        weights = [asdict(note) for note in self.weights if note.kind != "same"]
        return {"verdict": self.verdict} | asdict(self) | {"weights": weights}

    def __rich__(self) -> RenderableType:
        return Group(
            Text(self.verdict, style="bold green" if self.ok else "bold red"), *self.details()
        )

    @property
    def verdict(self) -> str:
        """The first line, which says whether the difference is rounding or a bug."""
        failed = [trial for trial in self.trials if trial.outcome == "failed"]
        where = f" in output {printable(self.output)!r}" if self.output else ""
        allowed = f"where {self.precision} allows {figure(self.tolerance)}"
        if self.gradual:
            allowed = "and builds up from no one step"
        error, backward = f"The error is {figure(self.error)}{where}, {allowed}.", self.gradients
        kinds = [pattern.kind for pattern in self.patterns]
        if self.outputs_agree and backward and not backward.ok:
            which = f"{figure(backward.error)}, in {printable(first_few(backward.differing, 2))}"
            return f"The outputs agree, but the gradients do not: a bug. Their error is {which}."
        if self.ok:
            start = f"The models agree {self.scope}".strip()
            if backward:
                start += f", and so do {backward.compared} gradients (to {figure(backward.error)})"
            if self.near_ties:
                ties = f"which sends {self.near_ties:,} near tie(s) the other way"
                return f"{start}: the difference is rounding, {ties}. Apart from that, t{error[1:]}"
            if not self.tolerance:
                return f"{start}: their whole numbers are the same."
            return f"{start}: the difference is rounding. {error}"
        start = "The models do not agree"
        if len(self.trials) > 1 and failed and failed[0].name not in ("given", "short"):
            start += f" when {failed[0].name}"
        if "random" in kinds:
            return f"{start}: an output is random between calls."
        if self.outputs_agree:  # so the port crashed, or its cache is wrong
            return f"{start}: a bug, not rounding."
        is_rest_right = self.error <= self.tolerance
        if kinds and kinds[0] in _UNCOVERED and (is_rest_right or not self.first):
            return (
                f"{start}: {_UNCOVERED[kinds[0]]}." + f" In the rest, t{error[1:]}" * is_rest_right
            )
        if "rounded" in kinds:
            return f"{start}: one step rounds to half precision. {error}"
        return f"{start}: a bug, not rounding." + f" {error}" * math.isfinite(self.error)

    def details(self) -> Iterator[RenderableType]:
        if len(self.trials) > 1:
            yield Text("\nInputs", style="bold")
            for trial in self.trials:
                error = "" if trial.error is None else f"error {figure(trial.error)}"
                facts = ", ".join(filter(None, (trial.inputs, error, trial.detail)))
                style = {"held": "", "failed": "red", "not tried": "dim"}[trial.outcome]
                yield indented(f"{trial.outcome:9} {trial.name}: {facts}", style=style)
        where = "" if not self.outputs_agree else " in the backward pass"
        if self.last:
            yield Text(f"\nLast values that agree{where}", style="bold")
            yield from both_sides(self.last, brief=True)
        if self.first:
            yield Text(f"\nFirst values that differ{where}", style="bold")
            yield from both_sides(self.first, brief=False)
        if self.between:
            yield Text("\nThe lines between", style="bold")
            for at in self.between[:_MOST_LINES]:
                yield indented(f"{_short(at.file)}:{at.line}  {at.source}")
            if more := self.between[_MOST_LINES:]:
                yield indented(f"{len(more)} more are in `between`.", style="dim")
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
        if self.cache and self.trials[-1].outcome == "failed":
            yield from (Text(""), self.cache)
        if self.notes:
            yield Text("")
            yield from (Text(printable(note)) for note in self.notes)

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
        place = f"{at.module} in {_short(at.file)}" if at.operation == "dumped" else place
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
