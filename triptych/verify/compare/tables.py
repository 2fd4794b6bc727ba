"""A comparison as tables that fit 80 columns."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from triptych.models.running.backends import LABELS
from triptych.system.terminal import heading, printable, table
from triptych.verify.agreement import TOLERANCES
from triptych.verify.compare.training_result import (
    LOCKSTEP_TOLERANCE,
    SLOPE_TOLERANCES,
    GradientComparison,
    Lockstep,
)

if TYPE_CHECKING:
    from triptych.verify.compare.result import Comparison

_TOKENS_SHOWN, _STEPS_SHOWN = 24, 6
_STYLES = {True: "bold green", False: "bold red"}  # by whether all is well


def sections(comparison: "Comparison") -> Iterator[RenderableType]:
    for section in (_verdict, _summary, _errors, _predictions):
        yield from section(comparison)
    if comparison.gradients:
        yield from _gradients(comparison.gradients)
    if comparison.steps:
        yield from _losses(comparison.steps)


def _verdict(comparison: "Comparison") -> Iterator[Text]:
    if comparison.forward_ok:
        steps = len(comparison.implementations["numpy"].errors)
        paths = "tuned paths and caches" if comparison.config.predicts_tokens else "tuned paths"
        yield Text(f"All three agree, at each of {steps} traced values.", _STYLES[True])
        yield Text(f"So do their {paths}.", _STYLES[True])
    for impl, outcome in comparison.implementations.items():
        if first := comparison.first_divergence(impl):
            yield Text(f"{LABELS[impl]} disagrees, first at {first}", _STYLES[False])
            for name, step, error in outcome.measured():
                if name == first:
                    limit = comparison.tolerance.at(step)
                    yield Text(f"  error {_figure(error)}, tolerance {limit:.0e}")
    yield from (Text(part.verdict, _STYLES[part.ok]) for part in comparison.training)
    if comparison.training and comparison.config.num_labels:
        yield Text("Training runs no task head, so that was compared without it.")
    if comparison.fits_in_window:
        yield Text("This input fits inside the window, so the window hid nothing.")
    if comparison.router_tie:
        yield Text(f"The choice of experts ties within rounding at {comparison.router_tie}.")
    if comparison.float32_error is not None:
        yield Text(
            f"In float32 they part at {comparison.float32_divergence}, as rounding can explain, "
            f"and by up to {_figure(comparison.float32_error)}. So float64 decides."
        )


def _summary(comparison: "Comparison") -> Iterator[RenderableType]:
    weights = "real" if comparison.real_weights else "random"
    inputs = ", ".join(f"{side} {list(shape)}" for side, shape in comparison.input_shapes.items())
    yield heading(
        f"{printable(comparison.name)}: {weights} weights, {comparison.dtype}, {inputs}\n"
    )
    outcomes = comparison.implementations.values()
    summary = table("", *LABELS.values(), "formula")
    totals = [*(outcome.parameters.total for outcome in outcomes), comparison.formula.total]
    summary.add_row("parameters", *(f"{total:,}" for total in totals))
    summary.add_row("output shape", *(str(list(x.output_shape)).replace(" ", "") for x in outcomes))
    differ = Text("DIFFER", _STYLES[False])
    summary.add_row("masks", *("equal" if x.masks_equal else differ for x in outcomes))
    yield summary


def _errors(comparison: "Comparison") -> Iterator[RenderableType]:
    yield heading("Largest relative error of a token, against NumPy in float64")
    errors = table("step", *LABELS.values(), "tolerance")
    for name, worst in comparison.errors_by_layer().items():
        errors.add_row(name, *_judged(worst.values(), comparison.tolerance.at(name.split()[-1])))
    yield errors


def _predictions(comparison: "Comparison") -> Iterator[RenderableType]:
    if comparison.read_tokens is None:
        return
    yield heading("The likeliest next token")
    tokens = table("after", *LABELS.values(), left=4)
    predicted = [outcome.predicted_tokens or [] for outcome in comparison.implementations.values()]
    for rows in zip(comparison.read_tokens, *predicted, strict=True):
        for pieces in list(zip(*rows, strict=True))[:_TOKENS_SHOWN]:
            tokens.add_row(*(printable(piece.strip(" ") or piece) for piece in pieces))
        if len(rows[0]) > _TOKENS_SHOWN:
            tokens.add_row(f"({len(rows[0]) - _TOKENS_SHOWN} more in --json)")
        tokens.add_section()
    yield tokens


def _gradients(found: GradientComparison) -> Iterator[RenderableType]:
    tolerance, slope_limit = TOLERANCES[found.dtype], SLOPE_TOLERANCES[found.dtype]
    yield heading(f"The loss and its gradients in {found.dtype}, against NumPy in float64")
    if found.float32_error is not None:
        yield Text(
            f"In float32 {found.float32_cause}, and the gradients differ by "
            f"{_figure(found.float32_error)}. So float64 decides."
        )
    loss = table("", *(LABELS[impl] for impl in found.loss_errors), "tolerance")
    loss.add_row("loss", *(f"{found.losses[impl]:.8f}" for impl in found.loss_errors))
    loss.add_row("its error", *_judged(found.loss_errors.values(), tolerance.output))
    loss.add_row(
        "slope along random directions", *_judged(found.slope_errors.values(), slope_limit)
    )
    yield loss

    yield heading("Flax's gradients against PyTorch's")
    parts: dict[str, float] = {}
    for name, error in found.errors.items():
        part = re.sub(r"^(output|\w+\.layers\.\d+|\w+\.\w+)\..*", r"\1", name)
        parts[part] = max(parts.get(part, 0), error)
    by_part = table("weights of", "error", "tolerance")
    for part, error in parts.items():
        by_part.add_row(part, *_judged([error], tolerance.gradient))
    yield by_part


def _losses(run: Lockstep) -> Iterator[RenderableType]:
    yield heading("The loss under Adam, in float64 and without dropout")
    steps = table("step", *(LABELS[impl] for impl in run.losses), "difference", "tolerance")
    spread = {n * (len(run.errors) - 1) // (_STEPS_SHOWN - 1) for n in range(_STEPS_SHOWN)}
    for index in sorted({*spread, (run.first_divergence or 1) - 1}):
        losses = (f"{losses[index]:.12f}" for losses in run.losses.values())
        steps.add_row(str(index + 1), *losses, *_judged([run.errors[index]], LOCKSTEP_TOLERANCE))
    yield steps


def _judged(errors: Iterable[float], limit: float) -> list[Text]:
    """A cell for each error, in red if it is too large, and one for the limit."""
    cells = [Text(_figure(error), "" if error <= limit else _STYLES[False]) for error in errors]
    return [*cells, Text(f"{limit:.0e}")]


def _figure(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "not finite"
