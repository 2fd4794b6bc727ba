"""A concept in this run's numbers: the shapes of its values, and its parameters."""

from dataclasses import dataclass

from triptych.page.concepts import Concept
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import Tally, layer_items, outer_items, symbol_values
from triptych_specs.layers import layer_groups
from triptych_specs.shapes import Step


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


def shapes_of(concept: Concept, steps: list[Step]) -> list[ShapeRow]:
    rows = [
        ShapeRow(label, axes, {_place(x): list(x.output) for x in steps if x.name.endswith(end)})
        for label, end, axes in concept.shapes
    ]
    return [row for row in rows if row.shapes]


def parameters_of(concept: Concept, config: TransformerConfig) -> Parameters:
    """In each kind of layer, and outside the layers."""
    rows = []
    for group in (g for s in config.stacks for g in layer_groups(config, s, by_weights=True)):
        items = [item.tally for item in layer_items(group.layer) if item.part == concept.part]
        kind = f"{group.layer.stack} layer"
        label = f"each of {group.count:,} {kind}s" if group.count > 1 else f"one {kind}"
        routed = " with experts" * bool(group.layer.config.num_experts)
        rows.append((label + routed, sum(items, Tally()).total, group.count))
    rows += [(x.label, x.tally.total, 1) for x in outer_items(config) if x.part == concept.part]
    values = symbol_values(config)
    used = {name for _, formula, _ in rows for product in formula.terms for name in product}
    return Parameters(
        [(label, str(x), x.evaluate(values)) for label, x, _ in rows if x.terms],
        sum(n * formula.evaluate(values) for _, formula, n in rows),
        {name: value for name, value in values.items() if name in used},
    )


def _place(step: Step) -> str:
    return "decoder to encoder" if "cross_attention" in step.name else step.name.partition(".")[0]
