"""The number of parameters in closed form."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.formula import Formula, symbol

Part = Literal["embedding", "attention", "feed_forward", "layer_norm", "output"]


@dataclass(frozen=True)
class ParameterCount:
    """Parameters by part. A tied table counts once, under `embedding`.

    Every LayerNorm counts under `layer_norm`, wherever it stands.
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


d, d_ff = symbol("d"), symbol("d_ff")
NORM = Tally(norms=2 * d)


def symbol_values(config: TransformerConfig) -> dict[str, int]:
    """What each symbol in this config's formulas stands for."""
    values = {"d": config.d_model, "d_ff": config.d_ff}
    for stack in config.stacks:
        values[depth_symbol(stack)] = config.num_layers(stack)
        values[vocab_symbol(config, stack)] = config.vocab_size(stack)
    if config.positions == "learned":
        values["P"] = config.position_offset + config.max_len
    if config.type_vocab_size and config.has_encoder:
        values["T"] = config.type_vocab_size
    return values


def depth_symbol(stack: Stack) -> str:
    return "N_enc" if stack == "encoder" else "N_dec"


def vocab_symbol(config: TransformerConfig, stack: Stack) -> str:
    if config.shares_token_table:
        return "V"
    return "V_src" if stack == "encoder" else "V_tgt"


def layer_items(config: TransformerConfig, stack: Stack) -> Iterator[Item]:
    """What one layer of a stack holds."""
    has_cross = stack == "decoder" and config.has_encoder
    attentions = ["self-attention", "cross-attention"] if has_cross else ["self-attention"]
    projection = Tally(d * d, d * config.attention_bias)
    for attention in attentions:
        yield Item(f"{attention} Q/K/V", "attention", projection * 3)
        yield Item(f"{attention} output", "attention", projection)
    bias = config.feed_forward_bias
    yield Item("feed-forward hidden", "feed_forward", Tally(d * d_ff, d_ff * bias))
    yield Item("feed-forward output", "feed_forward", Tally(d * d_ff, d * bias))
    yield Item("norms", "layer_norm", NORM * (len(attentions) + 1))


def outer_items(config: TransformerConfig) -> Iterator[Item]:
    """What stands outside the layers: embeddings, extra norms and the output layer."""
    for stack in config.stacks:
        table = Tally(symbol(vocab_symbol(config, stack)) * d)
        if stack == "decoder" and config.shares_token_table:
            yield Item("decoder tokens (tied)", "embedding", Tally())
        else:
            yield Item(f"{stack} tokens", "embedding", table)
        if config.positions == "learned":
            yield Item(f"{stack} positions", "embedding", Tally(symbol("P") * d))
        if config.type_vocab_size and stack == "encoder":
            yield Item("encoder types", "embedding", Tally(symbol("T") * d))
        if config.embedding_norm:
            yield Item(f"{stack} embedding norm", "layer_norm", NORM)
        if config.final_norm:
            yield Item(f"{stack} final norm", "layer_norm", NORM)
    if config.has_decoder:
        vocab, tied = symbol(vocab_symbol(config, "decoder")), config.tie_embeddings != "none"
        tally = Tally(vocab * d * (not tied), vocab * config.output_bias)
        yield Item("output layer (tied)" if tied else "output layer", "output", tally)


def tally_parts(config: TransformerConfig) -> dict[Part, Tally]:
    """The whole model's formulas, by part."""
    parts: dict[Part, Tally] = {}
    for stack in config.stacks:
        depth = symbol(depth_symbol(stack))
        for item in layer_items(config, stack):
            parts[item.part] = parts.get(item.part, Tally()) + item.tally * depth
    for item in outer_items(config):
        parts[item.part] = parts.get(item.part, Tally()) + item.tally
    return parts


def count_parameters(config: TransformerConfig) -> ParameterCount:
    """The closed form that each implementation's own count must equal."""
    values = symbol_values(config)
    parts = tally_parts(config).items()
    return ParameterCount(**{part: tally.total.evaluate(values) for part, tally in parts})
