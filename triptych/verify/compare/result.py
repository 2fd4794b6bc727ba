"""What a comparison found."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from rich.console import Group

from triptych.system.display import Displayable
from triptych.verify.agreement import TOLERANCES, Tolerance
from triptych.verify.compare.tables import sections
from triptych.verify.compare.training_result import GradientComparison, Lockstep
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount
from triptych_specs.layers import each_part
from triptych_specs.parts.description import Shape

ALIKE = 10  # right implementations' errors differ by up to this factor
_FLOAT64_IS_FINER = 2.0**-29


def layer_of(step: str) -> str:
    """The layer that a step is in; outside the layers, the step itself."""
    return ".".join(step.split(".")[:3])


@dataclass(frozen=True)
class Outcome:
    """One implementation against the reference."""

    parameters: ParameterCount
    output_shape: Shape
    output_dtype: str
    masks_equal: bool
    errors: dict[str, float]  # by trace name, in the order computed
    # Of the output of "tuned" and "cached"; in a model that ran by layers, also of each of those.
    path_errors: dict[str, dict[str, float]]
    predicted_ids: list[list[int]] | None  # the likeliest token after each real one
    predicted_tokens: list[list[str]] | None

    @property
    def error(self) -> float:
        return self.errors["output"]

    def measured(self) -> Iterator[tuple[str, str, float]]:
        """Each error, after its name and its step."""
        yield from ((step, step, error) for step, error in self.errors.items())
        for path, errors in self.path_errors.items():
            yield from ((f"{path} {step}", step, error) for step, error in errors.items())


@dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    name: str
    config: TransformerConfig
    dtype: str
    real_weights: bool
    input_shapes: dict[str, Shape]
    formula: ParameterCount
    implementations: dict[str, Outcome]
    read_tokens: list[list[str]] | None  # what the decoder was given, if that was text
    by_layers: bool = False
    router_tie: str | None = None  # the first router whose choice is within rounding
    float32_divergence: str | None = None  # if float32 was asked for, and could not decide
    float32_error: float | None = None  # the largest, then
    gradients: GradientComparison | None = None
    steps: Lockstep | None = None

    @property
    def tolerance(self) -> Tolerance:
        """The dtype's. But what magnified rounding in float32 does so in float64 too."""
        usual = TOLERANCES[self.dtype]
        if self.float32_error is None or self.router_tie:
            return usual
        expected = ALIKE * self.float32_error * _FLOAT64_IS_FINER
        return replace(usual, intermediate=max(usual.intermediate, expected))

    @property
    def training(self) -> list[GradientComparison | Lockstep]:
        """Those of the two comparisons of training that were asked for."""
        return [part for part in (self.gradients, self.steps) if part is not None]

    @property
    def ok(self) -> bool:
        return self.forward_ok and all(part.ok for part in self.training)

    @property
    def forward_ok(self) -> bool:
        return not any(map(self.first_divergence, self.implementations))

    @property
    def fits_in_window(self) -> bool:
        """Whether the model has a window that this input is too short to try."""
        states = (part.state() for *_, part in each_part(self.config, *self.config.stacks))
        longest = max(length for _, length in self.input_shapes.values())
        return any(state and state.window and state.window >= longest for state in states)

    def first_divergence(self, impl: str) -> str | None:
        """The first thing that differs: "parameters", "masks", a trace name, one such as
        "tuned output" or "cached output", or "dtype"."""
        outcome, tolerance = self.implementations[impl], self.tolerance
        agrees = {
            "parameters": outcome.parameters == self.formula,
            "masks": outcome.masks_equal,
            **{name: error <= tolerance.at(step) for name, step, error in outcome.measured()},
            "dtype": outcome.output_dtype == self.dtype,
        }
        return next((name for name, fine in agrees.items() if not fine), None)

    def errors_by_layer(self) -> dict[str, dict[str, float]]:
        """Each implementation's largest in each layer, and then on each of its other paths."""
        rows: dict[str, dict[str, float]] = {}
        for impl, outcome in self.implementations.items():
            for name, step, error in outcome.measured():
                if name != step and step != "output":
                    name = name.replace(step, "layers")
                # Without a final norm, a stack's result is that of its last layer.
                if name not in self.config.stacks or self.config.final_norm:
                    row = rows.setdefault(layer_of(name), {})
                    row[impl] = max(row.get(impl, 0.0), error)
        return rows

    def __rich__(self) -> Group:
        return Group(*sections(self))

    def to_dict(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "model": self.name,
            "config": self.config.model_dump(),
            "dtype": self.dtype,
            "weights": "real" if self.real_weights else "random",
            "input_shapes": self.input_shapes,
            "tolerance": asdict(self.tolerance),
            "formula_parameters": self.formula.total,
            "read_tokens": self.read_tokens,
            "by_layers": self.by_layers,
            "router_tie": self.router_tie,
            "float32_divergence": self.float32_divergence,
            "float32_error": self.float32_error,
            "implementations": {
                impl: {
                    **asdict(outcome),
                    "parameters": outcome.parameters.total,
                    "error": outcome.error,
                    "first_divergence": self.first_divergence(impl),
                }
                for impl, outcome in self.implementations.items()
            },
            "gradients": self.gradients and self.gradients.to_dict(),
            "steps": self.steps and self.steps.to_dict(),
        }
