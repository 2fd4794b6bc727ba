"""What a check found."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from triptych.output.display import Displayable
from triptych.output.terminal import printable, table
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, count_parameters

CauseId = Literal[
    "activation",
    "attention-scale",
    "batch-mixing",
    "cross-attention-source",
    "embedding-scale",
    "final-norm",
    "future-mask",
    "head-split",
    "layer-norm-eps",
    "layer-norm-variance",
    "low-precision",
    "masked-row-nan",
    "missing-bias",
    "nondeterministic",
    "norm-order",
    "padding-mask",
    "positions",
    "residual",
    "shared-layers",
    "softmax-axis",
    "softmax-output",
    "swapped-weights",
    "transposed-weight",
    "unused-weight",
]


def figure(value: float, digits: int = 2) -> str:
    """3e-7, not 3e-07."""
    if value == float("inf"):
        return "NaN or infinity"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def set_options(settings: Mapping[str, Any]) -> str:
    written = {k: figure(v, 7) if isinstance(v, float) else str(v) for k, v in settings.items()}
    return " ".join(f"--set {key}={value.lower()}" for key, value in written.items())


def keywords(settings: Mapping[str, Any]) -> str:
    written = {k: figure(v, 7) if isinstance(v, float) else repr(v) for k, v in settings.items()}
    return ", ".join(f"{key}={value}" for key, value in written.items())


@dataclass(frozen=True)
class Cause:
    """One difference between the port and the config. It is a choice if `settings` express it."""

    id: CauseId
    summary: str  # completes "the port ..."
    evidence: str
    fix: str
    size: float | None = None  # the error that it alone causes on a usual batch
    where: tuple[str, ...] = ()  # trace or weight names
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "choice" if self.settings else "mistake"


@dataclass(frozen=True)
class Unexplained:
    error: float  # on ordinary weights, with every cause that was found allowed for
    where: tuple[str, ...]  # the probes that still differ
    ruled_out: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Diagnosis(Displayable):
    """The answer of `check` and `check_module`. Errors are as `running.agreement` defines."""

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

    @property
    def settings(self) -> dict[str, Any]:
        """The config fields that express the port's choices."""
        return {key: value for cause in self.causes for key, value in cause.settings.items()}

    @property
    def verdict(self) -> str:
        mistakes = sum(cause.kind == "mistake" for cause in self.causes)
        if self.causes and not mistakes and not self.unexplained:
            lead = "The port is" if self.ok else "The port differs from the config, but it is"
            spell = set_options if self.pairing is None else keywords
            return f"{lead} a correct Transformer, with {spell(self.settings)}"
        if self.ok:
            return f"The port agrees with the reference, to {figure(self.error)}."
        if not self.causes and not self.unexplained:
            return "The port's output agrees with the reference, but one of its steps does not."
        counts = {"mistake": mistakes, "choice": len(self.causes) - mistakes}
        found = [f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n]
        found += ["an unexplained difference"] if self.unexplained else []
        listed = " and ".join(filter(None, [", ".join(found[:-1]), found[-1]]))
        return f"The port differs from the reference: {listed}."

    def to_dict(self) -> dict[str, Any]:
        result = {
            "ok": self.ok,
            "verdict": self.verdict,
            "error": self.error,
            "tolerance": self.tolerance,
            "first_divergence": self.first_divergence,
            "divergence_error": self.divergence_error,
            "causes": [
                asdict(cause) | {"kind": cause.kind, "where": list(cause.where)}
                for cause in self.causes
            ],
            "settings": self.settings,
            "unexplained": self.unexplained and asdict(self.unexplained),
            "notes": list(self.notes),
            "config": dict(self.config),
        }
        if self.parameters is not None:
            result |= {"pairing": self.pairing, "parameters": self._counts()}
        return result

    def __rich__(self) -> RenderableType:
        blocks = [*self._module_tables(), Group(*self._headline()), *self._findings()]
        if self.notes:
            blocks.append(_fields([("note", note) for note in self.notes]))
        return Group(*(Padding(b, (i > 0, 0, 0, 0), expand=False) for i, b in enumerate(blocks)))

    def _counts(self) -> dict[str, dict[str, int]]:
        assert self.parameters is not None
        counts = {"theirs": self.parameters, "ours": count_parameters(self.config)}
        return {who: asdict(count) | {"total": count.total} for who, count in counts.items()}

    def _module_tables(self) -> Iterator[RenderableType]:
        if self.pairing is None:
            return
        yield _pairing_table(self.pairing)
        counts, parts = self._counts(), table("parameters", "yours", "ours")
        for part, theirs in counts["theirs"].items():
            parts.add_row(part, f"{theirs:,}", f"{counts['ours'][part]:,}")
        yield parts
        usual = TransformerConfig.model_fields
        sizes = ("d_model", "num_heads", "d_ff", "num_encoder_layers", "num_decoder_layers")
        shown = {k: v for k, v in self.config if k in sizes or v != usual[k].default}
        yield Text("Config: " + keywords(shown))

    def _headline(self) -> Iterator[Text]:
        yield Text(self.verdict, "bold green" if self.ok else "bold red")
        if not self.ok:
            error, tolerance = figure(self.error), figure(self.tolerance)
            yield Text(f"Error on ordinary weights: {error} (tolerance {tolerance}).")
        if self.first_divergence not in (None, "output") and self.divergence_error is not None:
            error = figure(self.divergence_error)
            yield Text(f"First step that differs: {self.first_divergence} (error {error}).")

    def _findings(self) -> Iterator[RenderableType]:
        for cause in self.causes:
            style = "bold yellow" if cause.settings else "bold red"
            title = Text.assemble((cause.id, style), f" ({cause.kind}): ")
            title.append(printable(f"the port {cause.summary}."))
            size = "" if cause.size is None else f"{figure(cause.size)} alone, on a usual batch"
            rows = [("evidence", cause.evidence), ("size", size), ("fix", cause.fix)]
            yield Group(title, Padding(_fields(rows), (0, 0, 0, 2), expand=False))
        if self.unexplained:
            rest = self.unexplained
            title = Text.assemble(("unexplained", "bold red"), ": no known cause reproduces it.")
            rows = [("size", f"{figure(rest.error)} on ordinary weights")]
            rows += [("differs on", where) for where in rest.where]
            rows += [("ruled out", what) for what in rest.ruled_out]
            yield Group(title, Padding(_fields(rows), (0, 0, 0, 2), expand=False))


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
