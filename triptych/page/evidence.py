"""The agreement that a run measured, concept by concept."""

import math
import re
from dataclasses import dataclass
from typing import cast

from triptych.models.running.backends import LABELS
from triptych.models.running.batches import Batch
from triptych.page.concepts import Concept, holds
from triptych.page.miniature import Trained
from triptych.verify.agreement import TOLERANCES
from triptych.verify.compare import Comparison
from triptych.verify.compare.forward import CACHED_STEPS
from triptych.verify.compare.training_result import LOCKSTEP_TOLERANCE, SLOPE_TOLERANCES
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import describe_layer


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
    if not holds(concept.when, comparison.config):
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
    return _traced(comparison, concept)


def largest_error(comparison: Comparison) -> str:
    outcomes = comparison.implementations
    measured = ((impl, *x) for impl, outcome in outcomes.items() for x in outcome.measured())
    impl, name, step, error = max(measured, key=lambda x: x[-1])
    return (
        f"The error is largest in {LABELS[impl]}, at {_in_words(step, comparison.config)} "
        f"(`{name}`). It is {format_error(error)} there, and the tolerance is "
        f"{format_limit(comparison.tolerance.at(step))}."
    )


def _in_words(step: str, config: TransformerConfig) -> str:
    match step.split("."):
        case [stack, "layers", index, *inner]:
            parts = describe_layer(config, cast(Stack, stack), int(index)).sublayers
            titles = {part.name: f"the {part.title.lower()}" for part in parts}
            what = titles.get(inner[0], "a norm") if inner else "the result"
            return f"{what} of {stack} layer {index}"
        case [stack, "embedding"]:
            return f"the {stack}'s embeddings"
    return "the output" if step == "output" else f"the end of the {step}"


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
    method = (
        "The masks that the model applies to this run's input, cell by cell against the definition."
    )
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


def _traced(comparison: Comparison, concept: Concept) -> Evidence:
    outcomes, tolerance = comparison.implementations, comparison.tolerance
    steps = [step for step in outcomes["numpy"].errors if re.fullmatch(concept.steps, step)]
    steps = [step for step in steps if concept.covers(step, comparison.config)]
    findings = {}
    for impl, outcome in outcomes.items():
        worst = max(outcome.errors[step] for step in steps)
        ok = all(outcome.errors[step] <= tolerance.at(step) for step in steps)
        findings[impl] = Finding(format_error(worst), ok, worst)
    limits = " and ".join(dict.fromkeys(format_limit(tolerance.at(step)) for step in steps))
    method = (
        f"The largest relative error in {concept.measured}, against NumPy in float64. It includes "
        f"any error of the steps before. The tolerance is {limits}."
    )
    if "window" in concept.settings and comparison.fits_in_window:
        method += " This input fits inside the window, so the window hid nothing."
    return Evidence(method, findings)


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
        f"layer of each kind, of width {trained.config.d_model}. The error is that of the gradient "
        "along random directions, against finite differences of NumPy's loss (tolerance "
        f"{format_limit(limit)}). The two gradients differ by {format_error(gradients.error)} "
        f"(tolerance {format_limit(TOLERANCES['float64'].gradient)}), and the losses of "
        f"{len(steps.errors)} steps of Adam by {format_error(max(steps.errors))} (tolerance "
        f"{format_limit(LOCKSTEP_TOLERANCE)}). {gradients.problem or ''}".strip(),
        findings,
    )
