"""What `--gradients` and `--steps` found, as figures and as tables."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from triptych.models.running.backends import LABELS
from triptych.system.terminal import heading, table
from triptych.verify.agreement import TOLERANCES
from triptych.verify.compare.cells import error_cell, verdict

SLOPE_TOLERANCES = {"float64": 1e-6, "float32": 1e-4}  # finite differences round too
LOCKSTEP_TOLERANCE = 1e-8

_STEPS_SHOWN = 6


@dataclass(frozen=True)
class GradientComparison:
    dtype: str
    losses: dict[str, float]
    loss_errors: dict[str, float]  # against NumPy in float64
    errors: dict[str, float]  # by weight: Flax against PyTorch
    slope_errors: dict[str, float]  # against NumPy's finite differences
    float32_error: float | None = None  # if float32 was asked for, and could not decide
    float32_cause: str | None = None

    @property
    def error(self) -> float:
        return max(self.errors.values())

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def problem(self) -> str | None:
        tolerance = TOLERANCES[self.dtype]
        for impl, error in self.loss_errors.items():
            if error > tolerance.output:
                return f"{LABELS[impl]}'s loss is not NumPy's."
        wrong = [
            LABELS[i] for i, e in self.slope_errors.items() if e > SLOPE_TOLERANCES[self.dtype]
        ]
        blame = f"Finite differences contradict {' and '.join(wrong)}." if wrong else None
        if self.error > tolerance.gradient:
            worst = max(self.errors, key=self.errors.__getitem__)
            return f"The gradients differ, most at {worst}. {blame or ''}".strip()
        return blame

    def to_dict(self) -> dict[str, Any]:
        limits = {
            "tolerance": TOLERANCES[self.dtype].gradient,
            "slope_tolerance": SLOPE_TOLERANCES[self.dtype],
        }
        return {
            "ok": self.ok,
            "problem": self.problem,
            "error": self.error,
            **limits,
            **asdict(self),
        }

    def sections(self) -> Iterator[RenderableType]:
        tolerance = TOLERANCES[self.dtype]
        yield heading(f"The loss and its gradients in {self.dtype}, against NumPy in float64")
        if self.float32_error is not None:
            yield Text(
                f"In float32 {self.float32_cause}, and the gradients differ by "
                f"{self.float32_error:.1e}. So float64 decides."
            )
        judged = table("", *(LABELS[impl] for impl in self.loss_errors), "tolerance")
        judged.add_row("loss", *(f"{self.losses[impl]:.8f}" for impl in self.loss_errors))
        for label, errors, limit in (
            ("its error", self.loss_errors, tolerance.output),
            ("slope along random directions", self.slope_errors, SLOPE_TOLERANCES[self.dtype]),
        ):
            judged.add_row(label, *(error_cell(e, limit) for e in errors.values()), f"{limit:.0e}")
        yield judged

        yield heading("Flax's gradients against PyTorch's")
        parts: dict[str, float] = {}
        for name, error in self.errors.items():
            part = re.sub(r"^(output|\w+\.layers\.\d+|\w+\.\w+)\..*", r"\1", name)
            parts[part] = max(parts.get(part, 0), error)
        by_part = table("weights of", "error", "tolerance")
        for part, error in parts.items():
            by_part.add_row(
                part, error_cell(error, tolerance.gradient), f"{tolerance.gradient:.0e}"
            )
        yield by_part

    def verdict(self) -> Text:
        return verdict(
            self.problem or f"The gradients of all {len(self.errors)} weights agree.", self.ok
        )


@dataclass(frozen=True)
class Lockstep:
    learning_rates: list[float]
    losses: dict[str, list[float]]  # before each update

    @property
    def errors(self) -> list[float]:
        """At each step, the absolute difference of the two losses."""
        differences = (abs(a - b) for a, b in zip(*self.losses.values(), strict=True))
        return [x if math.isfinite(x) else math.inf for x in differences]

    @property
    def first_divergence(self) -> int | None:
        return next((n for n, x in enumerate(self.errors, 1) if x > LOCKSTEP_TOLERANCE), None)

    @property
    def ok(self) -> bool:
        return self.first_divergence is None

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "dtype": "float64",
            "error": max(self.errors),
            "tolerance": LOCKSTEP_TOLERANCE,
            "first_divergence": self.first_divergence,
            **asdict(self),
        }

    def sections(self) -> Iterator[RenderableType]:
        errors = self.errors
        yield heading("The loss under Adam, in float64 and without dropout")
        steps = table("step", *map(LABELS.__getitem__, self.losses), "difference", "tolerance")
        spread = {n * (len(errors) - 1) // (_STEPS_SHOWN - 1) for n in range(_STEPS_SHOWN)}
        for index in sorted({*spread, (self.first_divergence or 1) - 1}):
            losses = (f"{losses[index]:.12f}" for losses in self.losses.values())
            difference = error_cell(errors[index], LOCKSTEP_TOLERANCE)
            steps.add_row(str(index + 1), *losses, difference, f"{LOCKSTEP_TOLERANCE:.0e}")
        yield steps

    def verdict(self) -> Text:
        if not self.ok:
            return verdict(f"The losses part at step {self.first_divergence}.", False)
        errors = self.errors
        return verdict(f"Over {len(errors)} steps the losses agree to {max(errors):.1e}.", True)
