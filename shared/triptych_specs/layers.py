"""Which parts each layer has, and the norms around them. `parts/` describes the parts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.parts.attention import Attention
from triptych_specs.parts.delta import GatedDeltaRule
from triptych_specs.parts.description import Call, Norm, Part, State, Stored, describe_norm
from triptych_specs.parts.experts import MixtureOfExperts
from triptych_specs.parts.feed_forward import FeedForward
from triptych_specs.parts.latent import LatentAttention


@dataclass(frozen=True)
class Layer:
    stack: Stack
    config: TransformerConfig  # of this layer alone

    @property
    def sublayers(self) -> tuple[Part, ...]:
        config = self.config
        attention = LatentAttention if config.d_latent else Attention
        parts: dict[str, type[Part]] = {
            "self_attention": GatedDeltaRule if config.mixer_pattern == "d" else attention,
            "cross_attention": attention,
            "feed_forward": MixtureOfExperts if config.num_experts else FeedForward,
        }
        return tuple(
            parts[name](config, self.stack, name) for name in sublayers(config, self.stack)
        )

    @property
    def state(self) -> State:
        """What its first sublayer keeps."""
        state = self.sublayers[0].state()
        assert state is not None
        return state

    def call(self, part: Part, rows: int, src_len: int, tgt_len: int) -> Call:
        """The sizes of a part's call in a forward pass."""
        queries = src_len if self.stack == "encoder" else tgt_len
        return Call(rows, queries, src_len if part.name == "cross_attention" else queries)

    def norms_around(self, part: Part) -> tuple[list[Norm], list[Norm]]:
        """The norm before a sublayer, and the one after it or after its sum, if there is one."""
        config = self.config
        norm, second = (describe_norm(config, f"{part.name}_{x}") for x in ("norm", "output_norm"))
        if config.normalizes_sums:
            return [], [norm]
        has_second = config.sandwich_norm or config.norm_after_sublayer
        return [norm] * config.norm_first, [second] * has_second

    def stored(self) -> Iterator[Stored]:
        """Its weights, named relative to it."""
        for part in self.sublayers:
            title, (before, after) = part.name.replace("_", "-"), self.norms_around(part)
            for x in part.stored():
                yield replace(x, name=f"{part.name}.{x.name}", label=f"{title} {x.label}")
            inner = [replace(norm, name=f"{part.name}.{norm.name}") for norm in part.norms()]
            yield from (x for norm in (*before, *after, *inner) for x in norm.stored())


@dataclass(frozen=True)
class LayerGroup:
    """All the layers of a stack that are alike."""

    layer: Layer
    first: int  # the index of the first of them
    count: int


def describe_layer(config: TransformerConfig, stack: Stack, index: int) -> Layer:
    return Layer(stack, config.of_layer(index))


def describe_layers(config: TransformerConfig, stack: Stack) -> Iterator[Layer]:
    return (describe_layer(config, stack, index) for index in range(config.num_layers(stack)))


@lru_cache(maxsize=256)
def layer_groups(
    config: TransformerConfig, stack: Stack, by_weights: bool = False
) -> tuple[LayerGroup, ...]:
    """The kinds of layer in a stack, found from one round of the patterns, however deep it is.

    With `by_weights`, layers that hold the same weights are alike, whatever their windows.
    """
    depth, period = config.num_layers(stack), math.lcm(*map(len, config.patterns.values()))
    groups: dict[object, LayerGroup] = {}
    found = (
        layer_groups(config, stack)
        if by_weights
        else (
            LayerGroup(
                describe_layer(config, stack, index), index, (depth - 1 - index) // period + 1
            )
            for index in range(min(period, depth))
        )
    )
    for each in found:
        kind = tuple(each.layer.stored()) if by_weights else each.layer
        group = groups.get(kind)
        groups[kind] = replace(group, count=group.count + each.count) if group else each
    return tuple(groups.values())


def each_part(config: TransformerConfig, *stacks: Stack) -> Iterator[tuple[int, Layer, Part]]:
    """Each kind of sublayer in these stacks, after how many there are of it and its layer."""
    for stack in stacks:
        for group in layer_groups(config, stack):
            yield from ((group.count, group.layer, part) for part in group.layer.sublayers)


def sublayers(config: TransformerConfig, stack: Stack) -> tuple[str, ...]:
    """The names of the sublayers of each layer of a stack, in order."""
    if stack == "decoder" and config.has_encoder:
        return ("self_attention", "cross_attention", "feed_forward")
    return ("self_attention", "feed_forward")
