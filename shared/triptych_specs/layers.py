"""The one description of each layer: its linear maps and norms, and what varies between layers.

Weight shapes, the shape walk, counts, FLOPs and the diagram are all read from it. Widths are named
by the symbols of `widths`, so that one description gives both a shape and a formula.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from triptych_specs.config import FAST_TURNS, RotaryScaling, Stack, TransformerConfig


@dataclass(frozen=True)
class LinearMap:
    name: str
    d_in: str
    d_out: str
    bias: bool


@dataclass(frozen=True)
class Norm:
    name: str
    width: str
    bias: bool


@dataclass(frozen=True)
class Sublayer:
    """The names of its maps are relative to it, and those of its norms to the layer."""

    name: str  # self_attention, cross_attention or feed_forward
    maps: tuple[LinearMap, ...]
    norms: tuple[Norm, ...]  # the first is the paper's
    expert_maps: tuple[LinearMap, ...] = ()  # of each expert; `maps` is then the router


@dataclass(frozen=True)
class Rotation:
    """The numbers that decide a layer's rotary positions, with every default filled in."""

    width: int
    halves: bool  # whether dimension i is paired with i + width / 2, and not with i + 1
    base: float
    scaling: RotaryScaling = "none"
    factor: float = 1.0
    original_len: int = 1
    slow_turns: float = 1.0
    fast_turns: float = math.inf
    truncate: bool = True
    magnitude: float | None = None  # None leaves it to the scaling


@dataclass(frozen=True)
class Layer:
    stack: Stack
    sublayers: tuple[Sublayer, ...]
    window: int | None
    rotation: Rotation | None
    has_experts: bool


@dataclass(frozen=True)
class LayerGroup:
    """All the layers of a stack that are alike."""

    layer: Layer
    first: int  # the index of the first of them
    count: int


def widths(config: TransformerConfig) -> dict[str, int]:
    """What each symbol in the layers' descriptions stands for."""
    every = {
        "d": config.d_model,
        "d_ff": config.d_ff,
        "d_q": config.num_heads * config.d_head,
        "d_kv": config.kv_heads * config.d_head,
        "d_head": config.d_head,
        "E": config.num_experts,
        "d_expert": config.d_expert or config.d_ff,
    }
    used = set()
    for stack in config.stacks:
        for sublayer in (s for group in layer_groups(config, stack) for s in group.layer.sublayers):
            for linear in (*sublayer.maps, *sublayer.expert_maps):
                used |= {linear.d_in, linear.d_out}
            used |= {norm.width for norm in sublayer.norms}
    return {name: width for name, width in every.items() if name in used}


def describe_layer(config: TransformerConfig, stack: Stack, index: int) -> Layer:
    """Each pattern has a letter for each layer, and repeats."""
    windowed = config.window_pattern[index % len(config.window_pattern)] == "w"
    window = config.window if windowed else None
    routed = config.expert_pattern[index % len(config.expert_pattern)] == "e"
    has_experts = routed and config.num_experts > 0
    attentions = [_attention(config, name) for name in sublayers(config, stack)[:-1]]
    parts = (*attentions, _feed_forward(config, has_experts))
    return Layer(stack, parts, window, _rotation(config, window), has_experts)


def describe_layers(config: TransformerConfig, stack: Stack) -> Iterator[Layer]:
    return (describe_layer(config, stack, index) for index in range(config.num_layers(stack)))


@lru_cache(maxsize=256)
def layer_groups(
    config: TransformerConfig, stack: Stack, by_weights: bool = False
) -> tuple[LayerGroup, ...]:
    """The kinds of layer in a stack, found from one round of the patterns, however deep it is.

    With `by_weights`, layers that hold the same weights are alike, whatever their windows.
    """
    depth = config.num_layers(stack)
    period = math.lcm(len(config.window_pattern), len(config.expert_pattern))
    groups: dict[object, LayerGroup] = {}
    for index in range(min(period, depth)):
        layer = describe_layer(config, stack, index)
        kind = layer.sublayers if by_weights else layer
        group = groups.get(kind, LayerGroup(layer, index, 0))
        groups[kind] = replace(group, count=group.count + (depth - 1 - index) // period + 1)
    return tuple(groups.values())


def sublayers(config: TransformerConfig, stack: Stack) -> tuple[str, ...]:
    """The names of the sublayers of each layer of a stack, in order."""
    if stack == "decoder" and config.has_encoder:
        return ("self_attention", "cross_attention", "feed_forward")
    return ("self_attention", "feed_forward")


def describe_norm(config: TransformerConfig, name: str, width: str = "d") -> Norm:
    return Norm(name, width, bias=config.norm == "layer" and config.norm_bias)


def _attention(config: TransformerConfig, name: str) -> Sublayer:
    d_q = "d" if config.num_heads * config.d_head == config.d_model else "d_q"
    d_kv = d_q if config.kv_heads == config.num_heads else "d_kv"
    bias = config.attention_bias
    maps = (
        LinearMap("query", "d", d_q, bias),
        LinearMap("key", "d", d_kv, bias),
        LinearMap("value", "d", d_kv, bias),
        LinearMap("output", d_q, "d", config.biases_attention_output),
    )
    normed = ("query", "key") if config.qk_norm else ()
    inner = [describe_norm(config, f"{name}.{part}_norm", "d_head") for part in normed]
    return Sublayer(name, maps, (*_norms_around(config, name), *inner))


def _feed_forward(config: TransformerConfig, has_experts: bool) -> Sublayer:
    width, bias = "d_expert" if has_experts else "d_ff", config.feed_forward_bias
    inputs = ("gate", "hidden") if config.gated_feed_forward else ("hidden",)
    maps = (
        *(LinearMap(x, "d", width, bias) for x in inputs),
        LinearMap("output", width, "d", bias),
    )
    norms = _norms_around(config, "feed_forward")
    if has_experts:
        return Sublayer("feed_forward", (LinearMap("router", "d", "E", bias=False),), norms, maps)
    return Sublayer("feed_forward", maps, norms)


def _norms_around(config: TransformerConfig, sublayer: str) -> tuple[Norm, ...]:
    names = ("norm", "output_norm") if config.sandwich_norm else ("norm",)
    return tuple(describe_norm(config, f"{sublayer}_{name}") for name in names)


def _rotation(config: TransformerConfig, window: int | None) -> Rotation | None:
    if not config.d_rotary:
        return None
    halves = config.positions == "rotary_halves"
    if window is not None and config.window_rotary_base is not None:
        return Rotation(config.d_rotary, halves, config.window_rotary_base)
    return Rotation(
        config.d_rotary,
        halves,
        config.rotary_base,
        config.rotary_scaling,
        config.rotary_factor,
        config.rotary_original_len or config.max_len,
        config.rotary_slow_turns,
        config.rotary_fast_turns or FAST_TURNS.get(config.rotary_scaling, math.inf),
        config.rotary_truncate,
        config.rotary_magnitude,
    )
