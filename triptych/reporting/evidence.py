"""The agreement that a run measured, concept by concept."""

import math
import re
from dataclasses import dataclass, replace

from triptych.comparing import Comparison
from triptych.comparing.forward import CACHED_STEPS
from triptych.reporting.concepts import Concept
from triptych.running.batches import Batch


@dataclass(frozen=True)
class Finding:
    figure: str
    ok: bool
    error: float | None = None


@dataclass(frozen=True)
class Evidence:
    method: str
    findings: dict[str, Finding]  # by implementation; empty if this model has nothing to measure

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings.values())


def gather(concept: Concept, comparison: Comparison, batch: Batch) -> Evidence:
    if concept.name == "masks":
        return _masks(comparison, batch)
    if concept.name == "counting":
        return _counts(comparison)
    if concept.name == "cache":
        return _cache(comparison)
    assert concept.steps is not None
    evidence = _traced(comparison, concept.steps)
    if concept.name == "positions" and comparison.config.positions == "learned":
        caveat = "This model's positions are learned, so `sinusoids` did not run."
        return replace(evidence, method=f"{evidence.method} {caveat}")
    return evidence


def format_error(error: float) -> str:
    if not math.isfinite(error):
        return "not finite"
    return f"{error:.1e}".replace("e-0", "e-") if error else "0"


def format_limit(limit: float) -> str:
    return f"{limit:.0e}".replace("e-0", "e-")


def _masks(comparison: Comparison, batch: Batch) -> Evidence:
    findings = {
        impl: Finding("identical" if outcome.masks_equal else "different", outcome.masks_equal)
        for impl, outcome in comparison.implementations.items()
    }
    method = "The masks of this run's input, cell by cell against the definition."
    if not any(x is not None and x.any() for x in (batch.src_padding, batch.tgt_padding)):
        method += " This input has no padding: that takes two texts of unequal length."
    return Evidence(method, findings)


def _counts(comparison: Comparison) -> Evidence:
    findings = {
        impl: Finding(f"{outcome.parameters.total:,}", outcome.parameters == comparison.formula)
        for impl, outcome in comparison.implementations.items()
    }
    total = comparison.formula.total
    return Evidence(f"Parameters, part by part against the closed form's {total:,}.", findings)


def _cache(comparison: Comparison) -> Evidence:
    if not comparison.config.has_decoder:
        return Evidence("Not measured: this model has no decoder, so it has no cache.", {})
    outcomes = comparison.implementations.items()
    return _errors(
        f"Relative error of the logits of up to {CACHED_STEPS} tokens decoded one at a time, "
        "against one uncached pass of NumPy in float64.",
        {impl: outcome.path_errors["cached"]["output"] for impl, outcome in outcomes},
        comparison.tolerance.output,
    )


def _traced(comparison: Comparison, pattern: str) -> Evidence:
    outcomes = comparison.implementations
    steps = [step for step in outcomes["numpy"].errors if re.fullmatch(pattern, step)]
    worst = {impl: max(x.errors[step] for step in steps) for impl, x in outcomes.items()}
    what = f"Relative error at `{steps[0]}`"
    if len(steps) > 1:
        what = f"Largest relative error of {len(steps)} traced values"
    limit = comparison.tolerance.at(steps[0])
    return _errors(f"{what}, against NumPy in float64.", worst, limit)


def _errors(method: str, errors: dict[str, float], limit: float) -> Evidence:
    findings = {impl: Finding(format_error(x), x <= limit, x) for impl, x in errors.items()}
    return Evidence(f"{method} Tolerance {format_limit(limit)}.", findings)
