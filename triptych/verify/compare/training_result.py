"""What `--gradients` and `--steps` found."""

import math
from dataclasses import asdict, dataclass

from triptych.models.running.backends import LABELS
from triptych.verify.agreement import TOLERANCES

SLOPE_TOLERANCES = {"float64": 1e-6, "float32": 1e-4}  # finite differences round too
LOCKSTEP_TOLERANCE = 1e-8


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
        tolerance, limit = TOLERANCES[self.dtype], SLOPE_TOLERANCES[self.dtype]
        for impl, error in self.loss_errors.items():
            if error > tolerance.output:
                return f"{LABELS[impl]}'s loss is not NumPy's."
        wrong = [LABELS[impl] for impl, error in self.slope_errors.items() if error > limit]
        blame = f"Finite differences contradict {' and '.join(wrong)}." if wrong else None
        if self.error > tolerance.gradient:
            worst = max(self.errors, key=self.errors.__getitem__)
            return f"The gradients differ, most at {worst}. {blame or ''}".strip()
        return blame

    @property
    def verdict(self) -> str:
        return self.problem or f"The gradients of all {len(self.errors)} weights agree."

    def to_dict(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "problem": self.problem,
            "error": self.error,
            "tolerance": TOLERANCES[self.dtype].gradient,
            "slope_tolerance": SLOPE_TOLERANCES[self.dtype],
            **asdict(self),
        }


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

    @property
    def verdict(self) -> str:
        if not self.ok:
            return f"The losses part at step {self.first_divergence}."
        return f"Over {len(self.errors)} steps the losses agree to {max(self.errors):.1e}."

    def to_dict(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "dtype": "float64",
            "error": max(self.errors),
            "tolerance": LOCKSTEP_TOLERANCE,
            "first_divergence": self.first_divergence,
            **asdict(self),
        }
