"""A comparison as tables that fit 80 columns."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.models.running.backends import LABELS
from triptych.system.terminal import heading, printable, table
from triptych.verify.compare.cells import BAD, error_cell, figure, verdict
from triptych.verify.compare.result import Findings, layer_of

_TOKENS_SHOWN = 24


def render(comparison: Findings) -> RenderableType:
    sections = (_verdict, _summary, _errors, _predictions, _training)
    return Group(*(part for section in sections for part in section(comparison)))


def _summary(comparison: Findings) -> Iterator[RenderableType]:
    weights = "real" if comparison.real_weights else "random"
    inputs = ", ".join(f"{side} {list(shape)}" for side, shape in comparison.input_shapes.items())
    title = f"{printable(comparison.name)}: {weights} weights, {comparison.dtype}, {inputs}\n"
    yield Text(title, style="bold")
    outcomes = comparison.implementations.values()
    summary = table("", *LABELS.values(), "formula")
    totals = [*(outcome.parameters.total for outcome in outcomes), comparison.formula.total]
    summary.add_row("parameters", *(f"{total:,}" for total in totals))
    shapes = (str(list(outcome.output_shape)).replace(" ", "") for outcome in outcomes)
    summary.add_row("output shape", *shapes)
    summary.add_row("masks", *("equal" if x.masks_equal else Text("DIFFER", BAD) for x in outcomes))
    yield summary


def _errors(comparison: Findings) -> Iterator[RenderableType]:
    yield heading("Largest relative error of a token, against NumPy in float64")
    tolerance, outcomes = comparison.tolerance, comparison.implementations.values()
    layers: dict[str, list[str]] = {}
    for name, step, _ in comparison.implementations["numpy"].measured():
        if name == step:
            row = layer_of(step)
        else:
            row = name if step == "output" else name.replace(step, "layers")
        layers.setdefault(row, []).append(name)
    figures = [{name: error for name, _, error in outcome.measured()} for outcome in outcomes]
    errors = table("step", *LABELS.values(), "tolerance")
    for name, steps in layers.items():
        if name in comparison.config.stacks and not comparison.config.final_norm:
            continue  # the same value as its last layer
        limit = tolerance.at(name.split()[-1])
        worst = [max(by_name[step] for step in steps) for by_name in figures]
        cells = (error_cell(error, limit) for error in worst)
        errors.add_row(name, *cells, f"{limit:.0e}")
    yield errors


def _predictions(comparison: Findings) -> Iterator[RenderableType]:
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


def _training(comparison: Findings) -> Iterator[RenderableType]:
    for part in comparison.training:
        yield from part.sections()


def _verdict(comparison: Findings) -> Iterator[RenderableType]:
    if comparison.forward_ok:
        steps = len(comparison.implementations["numpy"].errors)
        paths = "tuned paths and caches" if comparison.config.has_decoder else "tuned paths"
        yield verdict(f"All three agree, at each of {steps} traced values.", ok=True)
        yield verdict(f"So do their {paths}.", ok=True)
    tolerance = comparison.tolerance
    for impl, outcome in comparison.implementations.items():
        if first := comparison.first_divergence(impl):
            yield Text(f"{LABELS[impl]} disagrees, first at {first}", style=BAD)
            for name, step, error in outcome.measured():
                if name == first:
                    yield Text(f"  error {figure(error)}, tolerance {tolerance.at(step):.0e}")
    yield from (part.verdict() for part in comparison.training)
    if comparison.router_tie:
        yield Text(f"The choice of experts ties within rounding at {comparison.router_tie}.")
    if comparison.float32_error is not None:
        yield Text(
            f"In float32 they part at {comparison.float32_divergence}, as rounding can explain, "
            f"and by up to {figure(comparison.float32_error)}. So float64 decides."
        )
    yield Text()
