"""Inputs and weights that a port is run on."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from impl_numpy import Transformer
from triptych.models.running.batches import Ids, Padding
from triptych.verify.agreement import TOLERANCES
from triptych.verify.check.sites import Site, all_sublayers, is_gain, token_table
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.shapes import walk_shapes, weight_shapes
from triptych_specs.weights import Weight, Weights, init_weights

TOLERANCE = TOLERANCES["float32"].output
# A probe holds so many rows of a vocabulary. They repeat for a larger one, and so do the logits.
VOCABULARY_ROWS = 131

Tokens = dict[Stack, Ids]
Output = Float[np.ndarray, "batch len width"]


class Sizes(NamedTuple):
    rows: int
    src_len: int
    tgt_len: int


@dataclass(frozen=True, eq=False)
class Probe:
    label: str  # completes "on ..."
    config: TransformerConfig
    weights: Weights
    ids: Tokens
    focus: tuple[str, ...] = ("",)  # the sites that it tests begin with one of these
    tolerance: float = TOLERANCE
    optional: bool = False  # a port may refuse it
    whole: bool = True  # every sublayer is at work
    long: bool = False
    # What `Altered` has worked out for it.
    idle: dict[Hashable, frozenset[Site]] = field(default_factory=dict, init=False)
    models: dict[Hashable, Transformer] = field(default_factory=dict, init=False)

    @cached_property
    def work(self) -> float:
        """Roughly the seconds that the reference takes on it, from the parts that are on."""
        config, (rows, length) = self.config, self.real.shape
        on = {n: w for n, w in self.weights.items() if w.ndim == 2 and not is_blank(w)}
        attentions = sum(name.endswith("attention.output.weight") for name in on)
        has_both = any("cross_attention" in name for name in on)
        sublayers = [s for s in all_sublayers(config) if has_both or s.stack == config.stacks[-1]]
        steps = 20 + 12 * len(sublayers) + 8 * sum(".layers." in name for name in on)
        products = sum(w.size for name, w in on.items() if ".embedding." not in name)
        products += attentions * length * config.num_heads * (2 * config.d_head + 100)
        return steps * (4e-6 + config.d_model * 2e-8) + rows * length * products * 6e-11

    @property
    def length(self) -> int:
        return max(ids.shape[1] for ids in self.ids.values())

    def padding(self, stack: Stack) -> Padding:
        return self.ids[stack] == self.config.pad_id(stack)

    @cached_property
    def real(self) -> Padding:
        """The output's positions that are not padding."""
        return ~self.padding(self.config.stacks[-1])

    @cached_property
    def defined(self) -> Padding:
        """The real positions, less those of rows whose source is all padding."""
        if not self.config.has_encoder:
            return self.real
        return self.real & ~self.padding("encoder").all(axis=1, keepdims=True)


def small_vocabulary(config: TransformerConfig) -> TransformerConfig:
    """The config that a probe's weights belong to."""
    sizes = {
        f"{side}_vocab_size": min(size, VOCABULARY_ROWS)
        for side, size in (("src", config.src_vocab_size), ("tgt", config.tgt_vocab_size))
        if size
    }
    return config.replace(**sizes, src_pad_id=None, tgt_pad_id=None)


def random_weights(config: TransformerConfig, seed: int) -> Weights:
    weights = init_weights(small_vocabulary(config), seed)
    # Unscaled scores of wide heads would be so large that rounding decided the softmax.
    scale = config.attention_scale or (config.positions == "relative")
    if scale * config.d_head**0.5 > 1:
        for name in (name for name in weights if name.endswith("query.weight")):
            weights[name] /= scale * config.d_head**0.5
    return weights


shapes_of = lru_cache(maxsize=8)(weight_shapes)


@lru_cache(maxsize=16)
def output_shape(config: TransformerConfig, rows: int, length: int) -> tuple[int, ...]:
    return walk_shapes(config, rows, length, length)[-1].output


def full_size(config: TransformerConfig, weights: Weights) -> Weights:
    """A copy of a probe's weights, with the whole vocabulary."""
    return {name: repeated(weights[name], shape) for name, shape in shapes_of(config).items()}


def repeated(array: Weight, shape: tuple[int, ...]) -> Weight:
    """A copy that repeats the array along any axis on which it is too short."""
    more = [(0, full - size) for size, full in zip(array.shape, shape, strict=True)]
    return np.pad(array, more, "wrap") if array.shape != shape else np.array(array, order="C")


def with_tokens(probe: Probe, stack: Stack, ids: Ids, rows: Float[np.ndarray, "..."]) -> Weights:
    """The probe's weights, with other embeddings for these ids."""
    name = token_table(probe.config, stack)
    table = probe.weights[name].copy()
    table[ids % len(table)] = rows
    return probe.weights | {name: table}


def with_other_token(probe: Probe, position: int) -> Probe:
    """With one token changed, in the first row of the last stack."""
    stack = probe.config.stacks[-1]
    ids, tokens = probe.ids[stack].copy(), plain_ids(probe.config, stack)
    ids[0, position] = tokens[0] if ids[0, position] != tokens[0] else tokens[-1]
    return replace(probe, ids=probe.ids | {stack: ids})


def per_token(output: Float[np.ndarray, "batch *len width"], probe: Probe) -> Output:
    """A head that answers once for a row is read as answering at each of its positions."""
    if output.ndim == 3:
        return output
    return np.broadcast_to(output[:, None], (*probe.real.shape, output.shape[-1]))


def token_rows(probe: Probe, stack: Stack, ids: Ids) -> Float[np.ndarray, "*ids d_model"]:
    return probe.weights[token_table(probe.config, stack)].take(ids, axis=0, mode="wrap")


def neutral(name: str, like: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """Ones for a norm's gain. Otherwise zeros, which take no memory and `is_blank` knows."""
    return np.ones_like(like) if is_gain(name) else np.broadcast_to(np.float32(0), like.shape)


def is_blank(tensor: Float[np.ndarray, "..."]) -> bool:
    return not any(tensor.strides)


def likely_pad_ids(config: TransformerConfig, stack: Stack) -> list[int]:
    """The ids that a port might take for padding by mistake."""
    size = config.vocab_size(stack)
    ids = dict.fromkeys([0, 1, config.src_pad_id, config.tgt_pad_id, 2, size - 1, 3])
    return [i for i in ids if i is not None and i < size and i != config.pad_id(stack)]


def plain_ids(config: TransformerConfig, stack: Stack) -> list[int]:
    """Ids that nobody takes for padding, if the vocabulary has any to spare."""
    ids = [i for i in range(min(config.vocab_size(stack), 64)) if i != config.pad_id(stack)]
    likely = likely_pad_ids(config, stack)
    spare = [i for i in ids if i not in likely]
    return spare if len(spare) > 1 else ids or [0]


# For each row, where the source and the target are padded. No real query is left without a key.
_NOWHERE = slice(0)
_LAYOUTS = {
    "none": [(_NOWHERE, _NOWHERE)],
    "mixed": [
        (_NOWHERE, _NOWHERE),
        (_NOWHERE, _NOWHERE),
        (slice(-3, None), slice(-2, None)),
        (_NOWHERE, slice(1, 3)),  # the future mask alone hides padding at the end of a target
        (slice(-2, None), slice(2, None, 3)),
    ],
    # Here some queries have no key: a target's leading padding, and all of the last row's.
    "leading": [
        (slice(2), _NOWHERE),
        (_NOWHERE, slice(2)),
        (slice(1), slice(1)),
        (slice(-3, None), slice(2)),
        (slice(None), _NOWHERE),
    ],
}


def make_tokens(config: TransformerConfig, sizes: Sizes, layout: str, seed: int = 0) -> Tokens:
    """Random ids, padded as the layout says. In "mixed", row 1 holds the likely pad ids."""
    random, tokens = np.random.default_rng(seed), {}
    for stack in config.stacks:
        side = int(stack == "decoder")
        length = min(sizes[1 + side], config.max_len)
        ids = random.choice(plain_ids(config, stack), (sizes.rows, length))
        if layout == "mixed" and sizes.rows > 1:
            likely = likely_pad_ids(config, stack)[: length - 1]
            ids[1, 1 : 1 + len(likely)] = likely
        if config.pad_id(stack) is not None:
            for row, places in zip(ids, _LAYOUTS[layout], strict=False):
                first = row[0]
                row[places[side]] = config.pad_id(stack)
                row[0] = row[0] if layout == "leading" else first
        tokens[stack] = ids
    return tokens
