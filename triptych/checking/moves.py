"""The changes that the search tries. Of two that explain the same, the earlier one is reported."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, permutations, product
from typing import Any

from triptych.checking import formulas
from triptych.checking.knobs import (
    Variant,
    coordinates,
    defaults,
    is_gain,
    layer_sites,
    scopes,
    sublayer_sites,
)
from triptych.checking.probes import likely_pad_ids
from triptych_specs.config import TransformerConfig
from triptych_specs.shapes import weight_shapes

EPSILONS = (1e-6, 1e-5, 1e-12, 1e-3, 1e-4, 1e-7, 1e-8, 1e-9)
VARIANCES = ("n-1", "outside", "n-1 outside", "uncentred", "no root")
EFFECTS = (*formulas.LEAKS, "after softmax")
EMPTY_ROWS = ("uniform", "uniform past", "unmasked", "unmasked past")
PROJECTIONS = ("query", "key", "value", "output")


def token_scales(config: TransformerConfig) -> dict[float, str]:
    d = config.d_model
    return {
        math.sqrt(config.d_head): "sqrt(d_head)",
        float(d): "d_model",
        1 / math.sqrt(d): "1/sqrt(d_model)",
        math.sqrt(d): "sqrt(d_model)",
        1.0: "1",
    }


def divisors(config: TransformerConfig) -> dict[float, str]:
    return {
        math.sqrt(config.num_heads): "sqrt(num_heads)",
        float(config.d_model): "d_model",
        float(config.d_head): "d_head",
        1 / math.sqrt(config.d_head): "1/sqrt(d_head)",
        math.sqrt(config.d_model): "sqrt(d_model)",
        1.0: "1",
    }


@cache
def all_moves(config: TransformerConfig) -> list[Variant]:
    moves = [*_knob_moves(config), *_layer_moves(config), *_tensor_moves(config)]
    return list({frozenset(move.items()): move for move in moves if move}.values())


def sites_of(config: TransformerConfig, knob: str) -> list[str]:
    return [site for name, site in defaults(config) if name == knob]


def _settings(config: TransformerConfig) -> Iterator[dict[str, Any]]:
    """Knobs of one site, alone and in the sets that one mistake turns together."""
    d = config.d_model
    layouts = ["sinusoidal", "sinusoidal_halves", "cosine", "cosine_halves"] * (d % 2 == 0)
    pad_ids = {i for stack in config.stacks for i in likely_pad_ids(config, stack)}
    pad_ids |= {config.pad_id(stack) or 0 for stack in config.stacks}
    two_stacks = len(config.stacks) == 2
    memories = ["decoder", "embedding", "unnormalised", "same layer", "0"]
    alone: dict[str, Sequence[Any]] = {
        "empty": EMPTY_ROWS,
        "norm_first": [not config.norm_first],
        "final_norm": [not config.final_norm],
        "embedding_norm": [not config.embedding_norm],
        "activation": list(formulas.ACTIVATIONS),
        "activated_output": [True],
        "eps": EPSILONS,
        "variance": VARIANCES,
        "token_scale": list(token_scales(config)),
        "scaled_positions": [True],
        "logit_scale": [math.sqrt(d), 1 / math.sqrt(d)],
        "positions": [*layouts, "none"],
        "base": [1e2, 1e3, 1e5, 1e8, 1e-4],
        "exponent": ["by column", "endpoint"],
        "offset": sorted({-1, 0, 1, 2, config.position_offset + 1}),
        "counting": ["rows", "real tokens"],
        "residual": ["none", "normalised", "after norm", "layer input", "twice"],
        "divisor": list(divisors(config)),
        "late_division": [True],
        "softmax": ["queries", "heads", "none"],
        "padding": ["none", "inverted", "early", "late", "by length", "queries"],
        "pad_id": ["other"] * two_stacks + sorted(pad_ids),
        "future": ["none", "causal", "peeks", "hides self", "inverted", "transposed", "self only"],
        "join": ["both"],
        "across": [True],
        "queries": ["memory"],
    }
    for knob, values in alone.items():
        yield from ({knob: value} for value in values)
    for variance, eps in product(VARIANCES[:3], EPSILONS[:3]):
        yield {"variance": variance, "eps": eps}
    for exponent, offset in product(("paired", "endpoint"), (1, 2)):
        yield {"counting": "real tokens", "offset": offset, "exponent": exponent}
    yield {"exponent": "by column", "base": 1e8}
    for layout in layouts:
        yield {"positions": layout, "exponent": "endpoint"}
    for heads in {1, 2, 4, 8, 12, 16, config.d_head, config.num_heads * 2} - {config.num_heads}:
        if d % heads == 0:
            yield {"heads": heads, "divisor": math.sqrt(d // heads)}
            yield {"heads": heads}
    for how in ("no transpose", "strided"):
        yield from ({"split": how, "merge": how}, {"split": how}, {"merge": how})
    for effect in EFFECTS:
        both = {"padding_effect": effect, "future_effect": effect}
        yield from (both, {"padding_effect": effect}, {"future_effect": effect})
        yield both | {"join": "sum"}
    yield {"padding": "none", "future": "none"}
    yield {"across": True, "padding": "none"}
    yield {"padding": "none", "future": "self only"}
    for empty in ("zero", *EMPTY_ROWS):
        for setting in (
            {"padding": "inverted"},
            {"padding": "queries"},
            {"future": "inverted"},
            {"future": "hides self"},
            {"softmax": "queries"},
            {"softmax": "heads"},
            {"padding": "inverted", "future": "inverted", "join": "both"},
        ):
            yield setting | {"empty": empty}
    if two_stacks:
        yield {"padding": "other stack"}
        yield {"queries": "memory", "values": "decoder"}
        for memory in memories:
            yield from ({"keys": memory, "values": memory}, {"keys": memory}, {"values": memory})
        for padding, future in product(("plain", "none", "other stack"), ("none", "causal")):
            yield {"keys": "decoder", "values": "decoder", "padding": padding, "future": future}
        yield {"keys": "decoder", "padding": "other stack"}


def _knob_moves(config: TransformerConfig) -> Iterator[Variant]:
    own = defaults(config)
    places: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for setting in _settings(config):
        knobs = tuple(setting)
        if knobs not in places:
            sites = [s for s in sites_of(config, knobs[0]) if all((k, s) in own for k in knobs)]
            if {"future_effect", "join"} & set(knobs):
                sites = [site for site in sites if own["future", site] == "causal"]
            # The source's padding mask serves two kinds of attention.
            on_source = tuple(site for site in sites if own.get(("future", site)) == "none")
            places[knobs] = [*scopes(sites), on_source]
        for scope in places[knobs]:
            yield {(knob, site): value for site in scope for knob, value in setting.items()}
    for effect, join in product(EFFECTS, ("either", "sum")):
        causal = [site for site in sites_of(config, "future") if own["future", site] == "causal"]
        move = {("padding_effect", site): effect for site in sites_of(config, "padding")}
        move |= {("future_effect", site): effect for site in causal}
        yield move | {("join", site): join for site in causal}
    order = {("norm_first", site): not config.norm_first for site in sublayer_sites(config)}
    yield order | {("final_norm", s): not config.final_norm for s in sites_of(config, "final_norm")}


def _layer_moves(config: TransformerConfig) -> Iterator[Variant]:
    stacks = [layer_sites(config, stack) for stack in config.stacks]
    for chosen in (stacks, *([layers] for layers in stacks)):
        for index in (0, -1):
            yield {("layer", layer): layers[index] for layers in chosen for layer in layers}
        yield {
            ("layer", layer): other
            for layers in chosen
            for layer, other in zip(layers, layers[::-1], strict=True)
        }
        for kept in (slice(-1), slice(1, None)):  # only the last layer counts, or only the first
            yield _skip(config, [layer for layers in chosen for layer in layers[kept]])
        yield _skip(config, [layers[-1] for layers in chosen])
    for layers in stacks:
        for one, other in permutations(layers, 2):
            yield {("layer", one): other, ("layer", other): one}
            yield {("layer", one): other}
    for scope in scopes(sublayer_sites(config)):
        yield {("skipped", f"{site}_norm"): True for site in scope}
        yield {("skipped", site): True for site in scope}
        yield {("skipped", site + end): True for site in scope for end in ("", "_norm")}


def _skip(config: TransformerConfig, layers: list[str]) -> Variant:
    prefixes = tuple(f"{layer}." for layer in layers)
    return {("skipped", s): True for s in sites_of(config, "skipped") if s.startswith(prefixes)}


def _tensor_moves(config: TransformerConfig) -> Iterator[Variant]:
    shapes, sites = weight_shapes(config), sublayer_sites(config)

    def read(pairs: Sequence[tuple[str, str | None]]) -> Variant:
        """Each first tensor is replaced by the second, where both exist and fit."""
        return {
            ("source", name): other
            for name, other in pairs
            if name in shapes and (other is None or shapes.get(other) == shapes[name])
        }

    def exchanges(pairs: Sequence[tuple[str, str]], borrow: bool = True) -> Iterator[Variant]:
        """Between modules: their weights and biases, their weights, their biases."""
        for ends in (("weight", "bias"), ("weight",), ("bias",)):
            forth = [(f"{a}.{end}", f"{b}.{end}") for a, b in pairs for end in ends]
            back = [(b, a) for a, b in forth]
            yield from map(read, (forth + back, forth, back) if borrow else (forth + back,))

    linear = [n for n in shapes if len(shapes[n]) == 2 and ".embedding." not in n]
    biases = [name for name in shapes if name.endswith(".bias")]
    yield {("transposed", name): True for name in linear}
    yield read([(name, None) for name in biases if "norm" not in name])
    yield read([(name, None) for name in biases])
    yield read([(name, None) for name in shapes if "norm." in name])
    yield read([(name, None) for name in biases if "norm" in name])
    yield read([(name, None) for name in shapes if is_gain(name)])
    for name in shapes:
        if len(shapes[name]) == 1 or name.endswith("types.weight"):
            yield read([(name, None)])
        if name.endswith("output.weight") and name in linear:
            yield {("transposed", name): True}
        if is_gain(name):
            bias = name.removesuffix("weight") + "bias"
            yield from (read([(name, None), (bias, None)]), read([(name, bias), (bias, name)]))

    qkv = PROJECTIONS[:3]
    for scope in scopes(sites):
        attentions = [site for site in scope if site.endswith("attention")]
        for parts in (PROJECTIONS, qkv, *zip(PROJECTIONS), ("key", "value"), ("query", "key")):
            modules = [f"{site}.{part}" for site in attentions for part in parts]
            yield {("transposed", f"{module}.weight"): True for module in modules}
            yield read([(f"{module}.bias", None) for module in modules])
            yield read([(f"{m}.{end}", None) for m in modules for end in ("weight", "bias")])
        for one, other in combinations(PROJECTIONS, 2):
            yield from exchanges([(f"{s}.{one}", f"{s}.{other}") for s in attentions])
        for order in (qkv[1:] + qkv[:1], qkv[2:] + qkv[:2], qkv[:1] * 3):
            turns = product(attentions, zip(qkv, order, strict=True), ("weight", "bias"))
            yield read([(f"{s}.{a}.{end}", f"{s}.{b}.{end}") for s, (a, b), end in turns])
        for parts in (("hidden", "output"), ("hidden",), ("output",)):
            modules = [f"{s}.{part}" for s in scope if s not in attentions for part in parts]
            yield {("transposed", f"{module}.weight"): True for module in modules}
            yield read([(f"{module}.bias", None) for module in modules])
        norms = [(f"{site}_norm.weight", f"{site}_norm.bias") for site in scope]
        for chosen in (slice(2), slice(1), slice(1, 2)):
            yield read([(name, None) for norm in norms for name in norm[chosen]])
        yield read(norms + [(bias, gain) for gain, bias in norms])

    layers = [layer for stack in config.stacks for layer in layer_sites(config, stack)]
    roles = list(dict.fromkeys(coordinates(site)[2] for site in sites))
    for scope, (one, other) in product(scopes(layers), combinations(roles, 2)):
        yield from exchanges([(f"{at}.{one}_norm", f"{at}.{other}_norm") for at in scope])
        pairs = [(f"{at}.{one}.{p}", f"{at}.{other}.{p}") for at in scope for p in PROJECTIONS]
        if "feed_forward" not in (one, other):
            yield from exchanges(pairs)
    for one, other in combinations(sites, 2):
        same_kind = one.endswith("attention") == other.endswith("attention")
        parts = PROJECTIONS if one.endswith("attention") else ("hidden", "output")
        pairs = [(f"{one}.{part}", f"{other}.{part}") for part in parts if same_kind]
        if same_kind and (len(sites) <= 16 or one.split(".")[0] == other.split(".")[0]):
            yield from exchanges(pairs)
            for pair in [*pairs, (f"{one}_norm", f"{other}_norm")]:
                yield from exchanges([pair], borrow=False)
    for part in ("embedding.tokens", "embedding.positions", "embedding.norm", "norm"):
        yield from exchanges([(f"encoder.{part}", f"decoder.{part}")])
    tables = [f"{stack}.embedding.tokens.weight" for stack in config.stacks]
    if "output.weight" in shapes:
        yield {("source", "output.weight"): tables[-1]}
        yield {("source", tables[0]): tables[-1]}
        yield {("source", tables[-1]): tables[0]}
