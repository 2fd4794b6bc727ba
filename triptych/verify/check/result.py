"""What a check found."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Literal

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from triptych.system.display import Displayable
from triptych.system.terminal import printable, table
from triptych.verify.check.spelling import Settings, figure, keywords, set_options
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, count_parameters

CauseId = Literal[
    "activation",
    "attention-scale",
    "batch-mixing",
    "cross-attention-source",
    "embedding-norm",
    "embedding-scale",
    "final-norm",
    "fixed-length",
    "future-mask",
    "gate",
    "grouped-queries",
    "head-split",
    "ignored-setting",
    "layer-norm-eps",
    "layer-norm-variance",
    "logit-scale",
    "low-precision",
    "masked-row-nan",
    "missing-bias",
    "nondeterministic",
    "norm-kind",
    "norm-order",
    "padding-mask",
    "positions",
    "qk-norm",
    "relative-bias",
    "residual",
    "rotary",
    "routing",
    "segments",
    "shared-layers",
    "soft-cap",
    "softmax-axis",
    "softmax-output",
    "swapped-weights",
    "transposed-weight",
    "unused-weight",
    "window",
]

NO_FIX = "none needed"
_FEW_SETTINGS = 3  # more would bury a model's verdict


@dataclass(frozen=True)
class Cause:
    """One difference from the config: a choice or a mistake."""

    id: CauseId
    summary: str  # completes "the port ..."
    evidence: str
    fix: str
    size: float | None = None  # the error that it alone causes on right-padded rows
    where: tuple[str, ...] = ()  # trace or weight names
    settings: Settings = field(default_factory=dict)  # the config fields that say the same
    deliberate: bool = False  # a model's own design, which no config field expresses
    # What it is made of, for code to test: each a kind of fault and its value.
    faults: tuple[tuple[object, object], ...] = field(default=(), repr=False, compare=False)

    @property
    def kind(self) -> str:
        return "choice" if self.settings or self.deliberate else "mistake"

    def to_dict(self) -> dict[str, object]:
        shown = {x.name: getattr(self, x.name) for x in fields(self) if x.repr}
        return shown | {"kind": self.kind, "where": list(self.where)}


@dataclass(frozen=True)
class Guess:
    """A difference that fits a part of the evidence, and could not be confirmed."""

    id: CauseId
    summary: str
    evidence: str
    where: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unexplained:
    error: float  # with every cause that was found allowed for
    where: tuple[str, ...]  # the probes that still differ
    ruled_out: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Diagnosis(Displayable):
    """The answer of `check` and `check_module`. Errors are as `verify.agreement` defines."""

    ok: bool
    config: TransformerConfig
    error: float
    tolerance: float
    first_divergence: str | None = None
    divergence_error: float | None = None
    causes: tuple[Cause, ...] = ()
    unexplained: Unexplained | None = None
    notes: tuple[str, ...] = ()
    pairing: dict[str, str] | None = None  # our weight's name: their tensor
    parameters: ParameterCount | None = None  # theirs
    guesses: tuple[Guess, ...] = ()
    longest: int = 0  # the tokens in the longest row that was compared

    @property
    def settings(self) -> Settings:
        """The config fields that express the choices."""
        return {key: value for cause in self.causes for key, value in cause.settings.items()}

    @property
    def verdict(self) -> str:
        who = self._who.capitalize()
        mistakes = sum(cause.kind == "mistake" for cause in self.causes)
        choices = len(self.causes) - mistakes
        if choices and not mistakes and not self.unexplained:
            if self.ok:
                few = 0 < len(self.settings) <= _FEW_SETTINGS
                what = self._spelled(self.settings) if few else _counted(choices, "choice") + "."
                return f"{who} is a correct Transformer, with {what}"
            unmeant = {k: v for c in self.causes if c.fix != NO_FIX for k, v in c.settings.items()}
            meant = "the config" if self.pairing is None else "what it is meant to be"
            what = self._spelled(unmeant) or _counted(choices, "choice") + "."
            return f"{who} differs from {meant}, but it is a correct Transformer, with {what}"
        if self.ok:
            return f"{who} agrees with the reference, to {figure(self.error)}{self._reach}."
        if not self.causes and not self.unexplained:
            return f"{who}'s output agrees with the reference, but one of its steps does not."
        found = [_counted(n, kind) for kind, n in (("mistake", mistakes), ("choice", choices)) if n]
        found += ["an unexplained difference"] if self.unexplained else []
        listed = " and ".join(filter(None, [", ".join(found[:-1]), found[-1]]))
        return f"{who} differs from the reference: {listed}."

    @property
    def details(self) -> "Details":
        """For printing: the config and, for a model, the pairing and the parameter counts."""
        return Details(self.config, self.pairing, self.parameters)

    def to_dict(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "error": self.error,
            "tolerance": self.tolerance,
            "longest": self.longest,
            "first_divergence": self.first_divergence,
            "divergence_error": self.divergence_error,
            "causes": [cause.to_dict() for cause in self.causes],
            "settings": self.settings,
            "unexplained": self.unexplained and asdict(self.unexplained),
            "guesses": [asdict(guess) | {"where": list(guess.where)} for guess in self.guesses],
            "notes": list(self.notes),
            **self.details.to_dict(),
        }

    def __rich__(self) -> RenderableType:
        blocks = [Group(*self._headline()), *self._mistakes(), *self._doubts(), *self._choices()]
        if self.notes:
            blocks.append(_fields([("note", note) for note in self.notes]))
        return _spaced(blocks)

    @property
    def _who(self) -> str:
        return "the port" if self.pairing is None else "your model"

    @property
    def _reach(self) -> str:
        """The limit of an agreement, where the config allows longer rows than were compared."""
        if self.longest >= self.config.max_len:
            return ""
        rows, unseen = f"{self.longest:,} tokens", unseen_at(self.config, self.longest)
        return f", on rows of up to {rows}" + f", which are too short to show {unseen}" * bool(
            unseen
        )

    def _spelled(self, settings: Settings) -> str:
        return set_options(settings) if self.pairing is None else keywords(settings)

    def _headline(self) -> Iterator[Text]:
        yield Text(self.verdict, "bold green" if self.ok else "bold red")
        error, tolerance = figure(self.error), figure(self.tolerance)
        yield Text(f"On random weights, the error is {error} (tolerance {tolerance}).")
        if self.first_divergence and self.error <= self.tolerance:
            yield Text("That much agrees. The difference shows on other probes, or in a step.")
        if self.longest:
            yield Text(f"Inputs had a length of up to {self.longest:,} tokens.")
        if self.first_divergence not in (None, "output") and self.divergence_error is not None:
            error = figure(self.divergence_error)
            yield Text(f"First step that differs: {self.first_divergence} (error {error}).")

    def _mistakes(self) -> Iterator[RenderableType]:
        for cause in (cause for cause in self.causes if cause.kind == "mistake"):
            rows = [("evidence", cause.evidence), ("size", _size(cause)), ("fix", cause.fix)]
            yield _entry(cause.id, f" (mistake): {self._who} {cause.summary}.", rows)

    def _doubts(self) -> Iterator[RenderableType]:
        if rest := self.unexplained:
            rows = [("size", f"an error of {figure(rest.error)} remains")]
            rows += [("differs on", where) for where in rest.where]
            rows += [("ruled out", what) for what in rest.ruled_out]
            yield _entry("unexplained", ": no known cause reproduces it.", rows)
        for guess in self.guesses:
            title = f" (unconfirmed): perhaps {self._who} {guess.summary}."
            yield _entry("guess", title, [("evidence", guess.evidence)], "bold")

    def _choices(self) -> Iterator[RenderableType]:
        rows: list[tuple[str, str]] = []
        for cause in (cause for cause in self.causes if cause.kind == "choice"):
            if cause.fix != NO_FIX:
                rows.append((cause.id, f"{cause.summary}: {cause.fix}"))
            else:
                spelled = self._spelled(cause.settings)
                rows.append((cause.id, cause.summary + f" ({spelled})" * bool(spelled)))
        if rows:
            title = Text.assemble(("choices", "bold yellow"), f": {self._who}")
            yield Group(title, Padding(_fields(rows), (0, 0, 0, 2), expand=False))


@dataclass(frozen=True, repr=False)
class Details(Displayable):
    config: TransformerConfig
    pairing: dict[str, str] | None
    parameters: ParameterCount | None

    def to_dict(self) -> dict[str, object]:
        found = {"pairing": self.pairing, "parameters": self._counts()} if self.parameters else {}
        return {"config": dict(self.config), **found}

    def _counts(self) -> dict[str, dict[str, int]]:
        counts = {"theirs": self.parameters, "ours": count_parameters(self.config)}
        return {who: asdict(x) | {"total": x.total} for who, x in counts.items() if x}

    def __rich__(self) -> RenderableType:
        usual = TransformerConfig.model_fields
        sizes = ("d_model", "num_heads", "d_ff", "num_encoder_layers", "num_decoder_layers")
        shown = {k: v for k, v in self.config if k in sizes or v != usual[k].default}
        blocks: list[RenderableType] = [Text("Config: " + keywords(shown))]
        if self.pairing is not None:
            counts, parts = self._counts(), table("parameters", "yours", "ours")
            for part, theirs in counts["theirs"].items():
                parts.add_row(part, f"{theirs:,}", f"{counts['ours'][part]:,}")
            blocks += [parts, _pairing_table(self.pairing)]
        return _spaced(blocks)


def unseen_at(config: TransformerConfig, length: int) -> str:
    """The parts that act only on longer rows."""
    reach = {
        "its window": config.window or 0,
        "its long rotary factors": config.original_len * config.rotates_by_length,
    }
    return " or ".join(part for part, tokens in reach.items() if length <= tokens < config.max_len)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"


def _size(cause: Cause) -> str:
    if cause.size is None:
        return ""
    if cause.size == 0:
        return "it does not show on ordinary, right-padded rows"
    if cause.size == float("inf"):
        return "it makes the output NaN on ordinary, right-padded rows"
    return f"on its own, it causes an error of {figure(cause.size)}"


def _spaced(blocks: list[RenderableType]) -> Group:
    return Group(*(Padding(b, (i > 0, 0, 0, 0), expand=False) for i, b in enumerate(blocks)))


def _entry(name: str, title: str, rows: list[tuple[str, str]], style: str = "bold red") -> Group:
    heading = Text.assemble((name, style), printable(title))
    return Group(heading, Padding(_fields(rows), (0, 0, 0, 2), expand=False))


def _fields(rows: list[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        if text:
            grid.add_row(label, Text(printable(text)))
    return grid


def _pairing_table(pairing: dict[str, str]) -> Table:
    """The first layer of each stack stands for the others; `pairing` has them all."""
    result = table("ours", "yours", left=2)
    shown = {
        ours: theirs
        for ours, theirs in pairing.items()
        if (".layers." not in ours or ".layers.0." in ours) and not ours.endswith(".bias")
    }
    for ours, theirs in shown.items():
        result.add_row(ours, Text(printable(theirs)))
    if len(shown) < len(pairing):
        result.caption = f"and {len(pairing) - len(shown)} biases and later layers: see .pairing"
    return result
