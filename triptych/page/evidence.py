"""The agreement that a run measured, concept by concept."""

import math
import re
from dataclasses import dataclass

from triptych.models.running.batches import Batch
from triptych.page.concepts import Concept, facts_of, holds
from triptych.page.miniature import Trained
from triptych.verify.agreement import TOLERANCES
from triptych.verify.compare import Comparison
from triptych.verify.compare.compare import sizes_of
from triptych.verify.compare.forward import CACHED_STEPS
from triptych.verify.compare.training_result import LOCKSTEP_TOLERANCE, SLOPE_TOLERANCES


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


def gather(concept: Concept, comparison: Comparison, batch: Batch, trained: Trained) -> Evidence:
    facts = {**facts_of(comparison.config), "length": max(sizes_of(batch)[1:])}
    if not holds(concept.when, facts):
        return Evidence("Not measured: this model does not have this part.", {})
    match concept.name:
        case "masks":
            return _masks(comparison, batch)
        case "counting":
            return _counts(comparison)
        case "cache":
            return _cache(comparison)
        case "training-step":
            return _training(trained)
    caveat = concept.caveat[1] if concept.caveat and holds(concept.caveat[0], facts) else ""
    return _traced(comparison, concept, caveat)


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
        method += " This input has no padding. To test that too, give texts of unequal length."
    return Evidence(method, findings)


def _counts(comparison: Comparison) -> Evidence:
    findings = {
        impl: Finding(f"{outcome.parameters.total:,}", outcome.parameters == comparison.formula)
        for impl, outcome in comparison.implementations.items()
    }
    total = comparison.formula.total
    return Evidence(f"Parameters, part by part against the closed form's {total:,}.", findings)


def _cache(comparison: Comparison) -> Evidence:
    limit = comparison.tolerance.output
    errors = {i: x.path_errors["cached"]["output"] for i, x in comparison.implementations.items()}
    return Evidence(
        f"The error of the logits of up to {CACHED_STEPS} tokens that the tuned model decodes one "
        "at a time, against one uncached pass of NumPy in float64. The tolerance is "
        f"{format_limit(limit)}.",
        {impl: Finding(format_error(x), x <= limit, x) for impl, x in errors.items()},
    )


def _traced(comparison: Comparison, concept: Concept, caveat: str) -> Evidence:
    outcomes, tolerance = comparison.implementations, comparison.tolerance
    steps = [step for step in outcomes["numpy"].errors if re.fullmatch(concept.steps or "", step)]
    findings = {}
    for impl, outcome in outcomes.items():
        worst = max(outcome.errors[step] for step in steps)
        ok = all(outcome.errors[step] <= tolerance.at(step) for step in steps)
        findings[impl] = Finding(format_error(worst), ok, worst)
    limits = " and ".join(dict.fromkeys(format_limit(tolerance.at(step)) for step in steps))
    method = (
        f"The largest relative error in {concept.measured}, against NumPy in float64. It includes "
        f"any error of the steps before. The tolerance is {limits}. {caveat}"
    )
    return Evidence(method.strip(), findings)


def _training(trained: Trained) -> Evidence:
    gradients, steps, limit = trained.gradients, trained.steps, SLOPE_TOLERANCES["float64"]
    findings = {}
    for impl, slope in gradients.slope_errors.items():
        is_loss_right = gradients.loss_errors[impl] <= TOLERANCES["float64"].output
        error = slope if is_loss_right else max(slope, gradients.loss_errors[impl])
        findings[impl] = Finding(format_error(error), is_loss_right and slope <= limit, error)
    if all(x.ok for x in findings.values()) and not (gradients.ok and steps.ok):
        findings = dict.fromkeys(findings, Finding("the two differ", False))  # and nothing says who
    return Evidence(
        "Measured in float64 on a small model with this one's options and random weights: one "
        f"layer of width {trained.config.d_model} in each stack. The error is that of the gradient "
        "along random directions, against finite differences of NumPy's loss (tolerance "
        f"{format_limit(limit)}). The two gradients differ by {format_error(gradients.error)} "
        f"(tolerance {format_limit(TOLERANCES['float64'].gradient)}), and the losses of "
        f"{len(steps.errors)} steps of Adam by {format_error(max(steps.errors))} (tolerance "
        f"{format_limit(LOCKSTEP_TOLERANCE)}). {gradients.problem or ''}".strip(),
        findings,
    )
