"""A concept in this model's numbers: its values' shapes, its parameters, and what it saves."""

from collections.abc import Iterator
from dataclasses import dataclass

from triptych.models.costs.formulas import forward_flops
from triptych.models.costs.state import state_bytes, states_of
from triptych.page.concepts import Concept, evaluate
from triptych.system.terminal import format_scaled
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import (
    Tally,
    count_parameters,
    distinction,
    layer_items,
    outer_items,
    symbol_values,
)
from triptych_specs.layers import layer_groups
from triptych_specs.parts.description import Step

_FLOPS_LENGTH = 1024


@dataclass(frozen=True)
class ShapeRow:
    label: str
    axes: str
    shapes: dict[str, list[int]]  # by place, such as "encoder"


@dataclass(frozen=True)
class Parameters:
    rows: list[tuple[str, str, int]]  # a label, a formula and its value
    total: int
    symbols: dict[str, int]


def shapes_of(concept: Concept, config: TransformerConfig, steps: list[Step]) -> list[ShapeRow]:
    steps = [step for step in steps if concept.covers(step.name, config)]
    rows = [
        ShapeRow(label, axes, {_place(x): list(x.output) for x in steps if x.name.endswith(end)})
        for label, end, axes in concept.shapes
    ]
    return [row for row in rows if row.shapes]


def parameters_of(concept: Concept, config: TransformerConfig) -> Parameters:
    """In each kind of layer that has the concept, and outside the layers."""
    rows = []
    for group in (g for s in config.stacks for g in layer_groups(config, s, by_weights=True)):
        if not evaluate(concept.when, group.layer.config):
            continue
        items = [item.tally for item in layer_items(group.layer) if item.part == concept.part]
        kind = " ".join([*distinction(config, group), f"{group.layer.stack} layer"])
        label = f"each of {group.count:,} {kind}s" if group.count > 1 else f"one {kind}"
        rows.append((label, sum(items, Tally()).total, group.count))
    rows += [(x.label, x.tally.total, 1) for x in outer_items(config) if x.part == concept.part]
    values = symbol_values(config)
    used = {name for _, formula, _ in rows for product in formula.terms for name in product}
    return Parameters(
        [(label, str(x), x.evaluate(values)) for label, x, _ in rows if x.terms],
        sum(n * formula.evaluate(values) for _, formula, n in rows),
        {name: value for name, value in values.items() if name in used},
    )


def effects_of(concept: Concept, config: TransformerConfig) -> Iterator[str]:
    """What the model costs, where that differs from what it would cost without the idea."""
    if concept.against is None:
        return
    without = _costs(config.replace(**evaluate(concept.against[1], config)))
    for (what, unit), own in _costs(config).items():
        other = without[what, unit]
        if abs(own - other) > other / 100:
            ratio, way = max(own, other) / min(own, other), "smaller" if own < other else "larger"
            much = f"{ratio:,.1f}".removesuffix(".0") + " times"
            much = much if ratio >= 1.5 else f"{abs(own - other) / other:.0%}"
            figures = " against ".join(format_scaled(x, unit).strip() for x in (own, other))
            yield f"{what} is {much} {way} here: {figures}."


def _costs(config: TransformerConfig) -> dict[tuple[str, str], int]:
    most, length = config.max_len, min(config.max_len, _FLOPS_LENGTH)
    cache = (
        state_bytes(states_of(config), 1, most, most, "float32").total() * config.predicts_tokens
    )
    flops = forward_flops(config, 1, length, length).total
    return {
        (f"The float32 cache for {most:,} tokens", "B"): cache,
        ("The number of parameters", ""): count_parameters(config).total,
        (f"The work of reading {length:,} tokens", "FLOPs"): flops,
    }


def _place(step: Step) -> str:
    return "decoder to encoder" if "cross_attention" in step.name else step.name.partition(".")[0]
