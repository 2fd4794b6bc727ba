"""The number of parameters in closed form."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.formula import Formula, symbol
from triptych_specs.layers import (
    Layer,
    LayerGroup,
    LinearMap,
    Norm,
    describe_norm,
    layer_groups,
    widths,
)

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
    values = widths(config)
    for stack in config.stacks:
        for group in layer_groups(config, stack, by_weights=True):
            values[depth_symbol(config, group)] = group.count
        values[vocab_symbol(config, stack)] = config.vocab_size(stack)
    if config.positions == "learned":
        values["P"] = config.position_offset + config.max_len
    if config.positions == "relative":
        values |= {"B": config.relative_buckets, "h": config.num_heads}
    if config.type_vocab_size and config.has_encoder:
        values["T"] = config.type_vocab_size
    return values


def depth_symbol(config: TransformerConfig, group: LayerGroup) -> str:
    """The number of layers in a group whose layers hold the same weights."""
    name = "N_enc" if group.layer.stack == "encoder" else "N_dec"
    if group.count == config.num_layers(group.layer.stack):
        return name
    return f"{name}_routed" if group.layer.has_experts else f"{name}_dense"


def vocab_symbol(config: TransformerConfig, stack: Stack) -> str:
    if config.shares_token_table:
        return "V"
    return "V_src" if stack == "encoder" else "V_tgt"


def layer_items(layer: Layer) -> Iterator[Item]:
    """What one layer holds."""
    for sublayer in layer.sublayers:
        label, part = sublayer.name.replace("_", "-"), part_of(sublayer.name)
        tallies: dict[str, Tally] = {}
        for linear in sublayer.maps:
            name = "Q/K/V" if linear.name in ("query", "key", "value") else linear.name
            tallies[name] = tallies.get(name, Tally()) + _linear_tally(linear)
        if sublayer.expert_maps:
            expert = sum(map(_linear_tally, sublayer.expert_maps), Tally())
            tallies["experts"] = expert * symbol("E")
        yield from (Item(f"{label} {name}", part, tally) for name, tally in tallies.items())
    norms = (norm for sublayer in layer.sublayers for norm in sublayer.norms)
    yield Item("norms", "layer_norm", sum(map(_norm_tally, norms), Tally()))


def outer_items(config: TransformerConfig) -> Iterator[Item]:
    """What stands outside the layers: embeddings, extra norms and the output layer."""
    d, norm = symbol("d"), _norm_tally(describe_norm(config, "norm"))
    for stack in config.stacks:
        table = Tally(symbol(vocab_symbol(config, stack)) * d)
        if stack == "decoder" and config.shares_token_table:
            yield Item("decoder tokens (tied)", "embedding", Tally())
        else:
            yield Item(f"{stack} tokens", "embedding", table)
        if config.positions == "learned":
            yield Item(f"{stack} positions", "embedding", Tally(symbol("P") * d))
        if config.positions == "relative":
            yield Item(f"{stack} relative bias", "attention", Tally(symbol("B") * symbol("h")))
        if config.type_vocab_size and stack == "encoder":
            yield Item("encoder types", "embedding", Tally(symbol("T") * d))
        if config.embedding_norm:
            yield Item(f"{stack} embedding norm", "layer_norm", norm)
        if config.final_norm:
            yield Item(f"{stack} final norm", "layer_norm", norm)
    if config.has_decoder:
        vocab, tied = symbol(vocab_symbol(config, "decoder")), config.ties_output
        tally = Tally(vocab * d * (not tied), vocab * config.output_bias)
        yield Item("output layer (tied)" if tied else "output layer", "output", tally)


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


def _linear_tally(linear: LinearMap) -> Tally:
    return Tally(symbol(linear.d_in) * symbol(linear.d_out), symbol(linear.d_out) * linear.bias)


def _norm_tally(norm: Norm) -> Tally:
    return Tally(norms=symbol(norm.width) * (1 + norm.bias))
