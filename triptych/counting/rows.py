"""The parameter table, as a textbook would lay it out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from triptych_specs.config import TransformerConfig
from triptych_specs.counts import (
    Tally,
    depth_symbol,
    distinction,
    layer_items,
    outer_items,
    symbol_values,
)
from triptych_specs.formula import symbol
from triptych_specs.layers import LayerGroup, layer_groups


@dataclass(frozen=True)
class Row:
    section: str
    label: str
    kind: Literal["item", "subtotal", "total"]
    formula: str
    weights: int
    biases: int
    norms: int
    total: int


def parameter_rows(config: TransformerConfig) -> Iterator[Row]:
    values = symbol_values(config)

    def row(
        section: str,
        label: str,
        tally: Tally,
        kind: Literal["item", "subtotal", "total"] = "item",
        formula: str | None = None,
    ) -> Row:
        columns = (tally.weights, tally.biases, tally.norms, tally.total)
        formula = str(tally.total) if formula is None else formula
        return Row(section, label, kind, formula, *(x.evaluate(values) for x in columns))

    whole = Tally()
    for group in (g for s in config.stacks for g in layer_groups(config, s, by_weights=True)):
        section, layer = _section(config, group), Tally()
        for item in layer_items(group.layer):
            layer += item.tally
            yield row(section, item.label, item.tally)
        yield row(section, "one layer", layer, "subtotal")
        depth = depth_symbol(config, group)
        layers = layer * symbol(depth)
        whole += layers
        yield row(
            section, f"all {values[depth]:,} layers", layers, "subtotal", f"{depth}·(one layer)"
        )
    for item in outer_items(config):
        whole += item.tally
        yield row("outside the layers", item.label, item.tally)
    sizes = {name: value for name, value in values.items() if not name.startswith("V")}
    yield row("model", "total", whole, "total", str(whole.total.substitute(sizes)))


def _section(config: TransformerConfig, group: LayerGroup) -> str:
    words = {"routed": "with experts", "dense": "without experts"}
    tags = (words.get(tag, tag) for tag in distinction(config, group))
    return ", ".join([group.layer.stack, *tags])
