"""The number of parameters in closed form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import mul
from typing import Literal

from triptych_specs.config import TransformerConfig
from triptych_specs.formula import Formula, symbol
from triptych_specs.layers import Layer, LayerGroup, layer_groups
from triptych_specs.parts.description import Stored
from triptych_specs.parts.ends import outer_weights, tied_names

Part = Literal["embedding", "attention", "feed_forward", "layer_norm", "output"]


@dataclass(frozen=True)
class ParameterCount:
    """Parameters by part. A tied table counts once, under `embedding`.

    Every norm counts under `layer_norm`, wherever it stands.
    """

    embedding: int = 0
    attention: int = 0
    feed_forward: int = 0
    layer_norm: int = 0
    output: int = 0

    @property
    def total(self) -> int:
        return self.embedding + self.attention + self.feed_forward + self.layer_norm + self.output


def part_of(module_path: str) -> Part:
    """The part that a module's parameters count under."""
    if module_path.endswith("norm"):
        return "layer_norm"
    for part in ("embedding", "attention", "feed_forward"):
        if part in module_path:
            return part
    return "output"


@dataclass(frozen=True)
class Tally:
    """Some parameters, split the way that hand counts tend to differ."""

    weights: Formula = field(default_factory=Formula)
    biases: Formula = field(default_factory=Formula)
    norms: Formula = field(default_factory=Formula)

    @property
    def total(self) -> Formula:
        return self.weights + self.biases + self.norms

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.weights + other.weights, self.biases + other.biases, self.norms + other.norms
        )

    def __mul__(self, times: Formula | int) -> "Tally":
        return Tally(self.weights * times, self.biases * times, self.norms * times)


@dataclass(frozen=True)
class Item:
    label: str
    part: Part
    tally: Tally


def symbol_values(config: TransformerConfig) -> dict[str, int]:
    """What each symbol in this config's formulas stands for."""
    groups = [x for stack in config.stacks for x in layer_groups(config, stack, by_weights=True)]
    weights = [*(x for group in groups for x in group.layer.stored()), *outer_weights(config)]
    widths = [width for x in weights for width in (*x.widths, x.copies) if width and width.symbol]
    return dict(widths) | {depth_symbol(config, group): group.count for group in groups}


def distinction(config: TransformerConfig, group: LayerGroup) -> list[str]:
    """The tags of the parts that some other layer of the stack does not have."""
    others = [x.layer.sublayers for x in layer_groups(config, group.layer.stack)]
    places = zip(group.layer.sublayers, zip(*others, strict=True), strict=True)
    return [part.tag for part, rivals in places if any(x.tag != part.tag for x in rivals)]


def depth_symbol(config: TransformerConfig, group: LayerGroup) -> str:
    """The number of layers in a group whose layers hold the same weights."""
    name = "N_enc" if group.layer.stack == "encoder" else "N_dec"
    return "_".join([name, *distinction(config, group)])


def layer_items(layer: Layer) -> list[Item]:
    """What one layer holds, with all its norms last."""
    return sorted(_items(layer.stored()), key=lambda item: item.part == "layer_norm")


def outer_items(config: TransformerConfig) -> Iterator[Item]:
    """What stands outside the layers: embeddings, extra norms and the output layer."""
    weights, tied = outer_weights(config), tied_names(config)
    labels = {x.label for x in weights if x.name in tied}
    for item in _items(weights, tied):
        yield Item(item.label + " (tied)" * (item.label in labels), item.part, item.tally)


def tally_parts(config: TransformerConfig) -> dict[Part, Tally]:
    """The whole model's formulas, by part."""
    parts: dict[Part, Tally] = {}
    for stack in config.stacks:
        for group in layer_groups(config, stack, by_weights=True):
            depth = symbol(depth_symbol(config, group))
            for item in layer_items(group.layer):
                parts[item.part] = parts.get(item.part, Tally()) + item.tally * depth
    for item in outer_items(config):
        parts[item.part] = parts.get(item.part, Tally()) + item.tally
    return parts


def count_parameters(config: TransformerConfig) -> ParameterCount:
    """The closed form that each implementation's own count must equal."""
    values = symbol_values(config)
    parts = tally_parts(config).items()
    return ParameterCount(**{part: tally.total.evaluate(values) for part, tally in parts})


def _items(weights: Iterable[Stored], tied: Iterable[str] = ()) -> Iterator[Item]:
    """One for each label. Buffers are no parameters."""
    tallies: dict[tuple[str, Part], Tally] = {}
    for weight in weights:
        if weight.kind != "buffers":
            symbols = [symbol(x.symbol) for x in (*weight.widths, weight.copies) if x and x.symbol]
            size = reduce(mul, symbols) * (weight.name not in tied)
            row = weight.label, part_of(weight.name.rpartition(".")[0])
            tallies[row] = tallies.get(row, Tally()) + Tally(**{weight.kind: size})
    return (Item(label, part, tally) for (label, part), tally in tallies.items())
