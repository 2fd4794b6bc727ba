"""A large model as a series of small ones, so that memory does not grow with its depth.

Each piece is an ordinary Transformer of one layer. Its token table holds the states that the layer
before it gave, a row for each token, and its ids count through those rows. The output layer is
taken a range of the vocabulary at a time.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from triptych.models.costs.needs import FRAMEWORKS, LAYER_OBJECTS, bytes_to_compare
from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Batch
from triptych.models.sources import Source
from triptych.verify.compare.objective import without_head
from triptych.verify.compare.result import layer_of
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import layer_groups
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import RandomWeights, Weight, Weights

WHOLE_UP_TO = 1_000_000_000  # bytes, the frameworks aside
OUTPUT_NUMBERS = 50_000_000  # the most of the output layer in one piece

# The tuned path and the cache give only logits, so every piece needs a few.
_FEW_LOGITS = 256
_SIDES = {"encoder": "src", "decoder": "tgt"}
_BARE_TABLE = {"scale_embeddings": False, "embedding_scale": 1.0, "embedding_norm": False}

Value = TypeVar("Value")
Layers = dict[Stack, int]  # the one layer that a piece has of each of its stacks


@dataclass(frozen=True)
class Piece:
    """With its defaults, the whole model."""

    config: TransformerConfig
    batch: Batch
    weights: Weights
    name: str = "output"  # the step of the whole model that its own output stands for
    steps: dict[str, str] | None = None  # where its own steps, and those inside, are in the model
    reads: dict[str, str] = field(default_factory=dict)  # the step that each token table ends with
    vocabulary: slice = field(default_factory=lambda: slice(0, None))

    def renamed(self, values: dict[str, Value]) -> dict[str, Value]:
        """Those of its steps that are the whole model's too, under their names there."""
        if self.steps is None:
            return values
        own = ((step, layer_of(step)) for step in values if layer_of(step) in self.steps)
        return {step.replace(layer, self.steps[layer], 1): values[step] for step, layer in own}

    def weights_after(self, states: Mapping[str, HostArray], dtype: str) -> Mapping[str, Weight]:
        """The weights for whoever got these states from the earlier pieces."""
        weights = dict(self.weights)
        for table, step in self.reads.items():
            rows = states[step].reshape(-1, self.config.d_model)
            weights[table] = np.concatenate([weights[table], rows])
        return _Converted(weights, dtype)

    def real_output(self, output: HostArray) -> HostArray:
        """Without the logits of the rows that hold states."""
        start, stop = self.vocabulary.start, self.vocabulary.stop
        return output[..., : stop and stop - start]


def plan(config: TransformerConfig, sizes: tuple[int, int, int], dtype: str) -> tuple[bool, int]:
    """Whether to run a layer at a time, and an upper estimate of the bytes that are needed."""
    at_once = bytes_to_compare(config, *sizes, dtype)
    # The stacks of a piece share their patterns, and so need layers that are all alike.
    kinds = [layer_groups(config, stack) for stack in config.stacks]
    if at_once - FRAMEWORKS <= WHOLE_UP_TO or (len(kinds) > 1 and max(map(len, kinds)) > 1):
        return False, at_once
    tokens: dict[Stack, int] = {"encoder": sizes[0] * sizes[1], "decoder": sizes[0] * sizes[2]}
    pieces = [
        _one_layer(config, dict.fromkeys(config.stacks, group.first), tokens, _widest(config))
        for group in kinds[-1]
    ]
    table = max(map(config.vocab_size, config.stacks)) * config.d_model * 8  # and its stored form
    layers = sum(map(config.num_layers, config.stacks)) * LAYER_OBJECTS
    needed = max(bytes_to_compare(piece, *sizes, dtype) for piece in pieces) + table + layers
    return needed < at_once, min(needed, at_once)


def pieces_of(source: Source, batch: Batch, seed: int, by_layers: bool) -> Iterator[Piece]:
    """Their weights are float32, unless float64 is stored."""
    weights: Mapping[str, Weight]
    if source.checkpoint is None:
        weights = RandomWeights(source.config, seed, "float32")
    else:
        weights = source.weights("float64" if source.checkpoint.is_float64 else "float32")
    if by_layers:
        yield from layer_by_layer(source.config, weights, batch)
    else:
        yield Piece(source.config, batch, dict(weights))


def layer_by_layer(
    config: TransformerConfig, weights: Mapping[str, Weight], batch: Batch
) -> Iterator[Piece]:
    """The embeddings, each layer, and the output. Weights are read as their turn comes."""
    cutter, last = _Cutter(config, weights, batch), config.stacks[-1]
    yield cutter.embeddings()
    # Each of the decoder's pieces makes the encoder's output anew, from the last layer's input.
    behind: Layers = {}
    if len(config.stacks) > 1:
        behind["encoder"] = config.num_encoder_layers - 1
        yield from (cutter.layer({"encoder": index}) for index in range(behind["encoder"]))
    final = config.num_layers(last) - 1
    yield from (cutter.layer(behind | {last: index}) for index in range(final))
    size, width = config.vocab_size("decoder"), _widest(config)
    for start in range(0, size, width) if config.predicts_tokens else [0]:
        start = min(start, size - width)  # ranges of one width, so that Flax compiles once
        yield cutter.layer(behind | {last: final}, slice(start, start + width))


class _Cutter:
    def __init__(
        self, config: TransformerConfig, weights: Mapping[str, Weight], batch: Batch
    ) -> None:
        self._config, self._weights, self._batch = config, weights, batch
        self._ids = {stack: batch.arguments[_SIDES[stack]] for stack in config.stacks}
        self._rows = {s: self._token_table(s)[ids.ravel()] for s, ids in self._ids.items()}
        self._few = slice(0, min(_FEW_LOGITS, _widest(config)))
        if config.predicts_tokens:
            tied = config.ties_output
            self._output = self._token_table("decoder") if tied else weights["output.weight"].T

    def embeddings(self) -> Piece:
        """With the first layers behind them, because a stack cannot have none."""
        layers = dict.fromkeys(self._config.stacks, 0)
        piece = self._piece(layers, None, embeds=True)
        for stack, rows in self._rows.items():
            piece.weights[_table(stack)] = np.concatenate([piece.weights[_table(stack)], rows])
        steps = {f"{stack}.embedding": f"{stack}.embedding" for stack in layers}
        return replace(piece, name=list(steps)[-1], steps=steps)

    def layer(self, layers: Layers, vocabulary: slice | None = None) -> Piece:
        """With `vocabulary`, it is the model's last, and gives that range of its output."""
        steps, reads = {}, {}
        for stack, index in layers.items():
            steps[f"{stack}.layers.0"] = name = f"{stack}.layers.{index}"
            reads[_table(stack)] = f"{stack}.layers.{index - 1}" if index else f"{stack}.embedding"
            if index == self._config.num_layers(stack) - 1:
                steps[stack] = stack
        if vocabulary:
            steps["output"] = name = "output"
        piece = self._piece(layers, vocabulary, embeds=False)
        return replace(piece, name=name, steps=steps, reads=reads)

    def _piece(self, layers: Layers, vocabulary: slice | None, embeds: bool) -> Piece:
        whole = self._config if vocabulary else without_head(self._config)
        tokens = {stack: ids.size for stack, ids in self._ids.items()}
        vocabulary = vocabulary or self._few
        width = (vocabulary.stop - vocabulary.start) * whole.predicts_tokens
        config = _one_layer(whole, layers, tokens, width, embeds)
        arguments, paddings = {}, {}
        for stack in layers:
            side, size = _SIDES[stack], config.vocab_size(stack)
            arguments[side] = np.arange(size - tokens[stack], size).reshape(self._ids[stack].shape)
            paddings[f"{side}_padding"] = getattr(self._batch, f"{side}_padding")
        if config.type_vocab_size and "src_types" in self._batch.arguments:
            arguments["src_types"] = self._batch.arguments["src_types"]
        batch = Batch(arguments | paddings, **paddings)
        weights = {x: self._weight(x, layers, vocabulary) for x in weight_shapes(config)}
        return Piece(config, batch, weights, vocabulary=vocabulary if width else slice(0, None))

    def _weight(self, name: str, layers: Layers, vocabulary: slice) -> Weight:
        """A token table still lacks the rows that its ids count through."""
        if name == _table("decoder") and self._config.predicts_tokens:
            return self._output[vocabulary]  # the output layer, if it is tied; else never looked up
        if name in map(_table, layers):
            return next(iter(self._rows.values()))[:0]
        if name == "output.weight":
            return np.pad(self._output[vocabulary].T, [(0, 0), (0, self._ids["decoder"].size)])
        if name == "output.bias":
            return np.pad(self._weights[name][vocabulary], (0, self._ids["decoder"].size))
        for stack, index in layers.items():
            own = name.replace(f"{stack}.layers.0.", f"{stack}.layers.{index}.")
            if own != name and "relative_bias" not in name:  # which all share with the first
                return self._weights[own]
        return self._weights[name]

    def _token_table(self, stack: Stack) -> Weight:
        return self._weights[_table("encoder" if self._config.shares_token_table else stack)]


def _one_layer(
    config: TransformerConfig,
    layers: Layers,
    tokens: Mapping[Stack, int],
    logits: int,
    embeds: bool = True,
) -> TransformerConfig:
    index = list(layers.values())[-1]
    if not embeds:
        adds_positions = config.positions.startswith(("sinusoidal", "learned"))
        positions = "none" if adds_positions else config.positions
        config = config.replace(**_BARE_TABLE, type_vocab_size=0, positions=positions)
    return config.replace(
        num_encoder_layers=int("encoder" in layers),
        num_decoder_layers=int("decoder" in layers),
        src_vocab_size=tokens["encoder"] if "encoder" in layers else None,
        tgt_vocab_size=logits + tokens["decoder"] if "decoder" in layers else None,
        src_pad_id=None,
        tgt_pad_id=None,
        tie_embeddings="decoder" if config.ties_output else "none",
        **{name: pattern[index % len(pattern)] for name, pattern in config.patterns.items()},
    )


def _widest(config: TransformerConfig) -> int:
    """How much of the vocabulary each of the last pieces takes."""
    size = config.vocab_size("decoder") or 1
    return math.ceil(size / math.ceil(size * config.d_model / OUTPUT_NUMBERS))


def _table(stack: Stack) -> str:
    return f"{stack}.embedding.tokens.weight"


class _Converted(Mapping[str, Weight]):
    """Each weight is converted as it is looked up, so that only the model holds them all."""

    def __init__(self, weights: Weights, dtype: str) -> None:
        self._weights, self._dtype = weights, dtype

    def __getitem__(self, name: str) -> Weight:
        return self._weights[name].astype(self._dtype, copy=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
