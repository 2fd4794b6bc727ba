"""Which tensor each step reads, and how."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations as subsets
from itertools import permutations, product
from typing import TYPE_CHECKING

import numpy as np

from triptych.verify.check import sites
from triptych.verify.check.faults.fault import (
    Change,
    Fault,
    Settings,
    Variant,
    Words,
    always,
    at,
)
from triptych.verify.check.faults.place import Impossible, Place
from triptych.verify.check.probes import is_blank, neutral
from triptych.verify.check.sites import OUTPUT, Site, is_gain, scopes
from triptych_specs.config import TransformerConfig
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weight

if TYPE_CHECKING:
    from triptych.verify.check.altered import Altered

PROJECTIONS = ("query", "key", "value", "output")
_DENSE = ("gate", "hidden", "output")
_BIASES = ("attention_bias", "attention_output_bias", "feed_forward_bias", "output_bias")
_OWN_TENSORS = "give each module its own tensors"
_FEW_SUBLAYERS = 16  # up to so many, tensors are also exchanged between the stacks


@lru_cache(maxsize=64)
def _weights(config: TransformerConfig) -> list[Site]:
    """The stored ones, and those that a tied table stands for."""
    tied = ["decoder.embedding.tokens.weight"] * config.has_decoder + ["output.weight"] * len(
        sites.output(config)
    )
    return [Site(name) for name in dict.fromkeys([*weight_shapes(config), *tied])]


def _stored_as(config: TransformerConfig, name: Site) -> Site:
    if name.role == "embedding.tokens.weight" or (name == "output.weight" and config.ties_output):
        return sites.token_table(config, name.stack)
    return name


def _tensor_settings(_: TransformerConfig, source: Site | None, __: object) -> Iterator[Settings]:
    if source is not None:
        yield from ({"tie_embeddings": tie} for tie in ("decoder", "inputs", "all"))
        return
    for count in range(1, len(_BIASES) + 1):
        for fields in subsets((*_BIASES, "norm_bias"), count):
            yield dict.fromkeys(fields, False)


def _matrices(config: TransformerConfig) -> list[Site]:
    return [
        Site(name)
        for name, shape in weight_shapes(config).items()
        if len(shape) == 2 and ".embedding." not in name
    ]


def tensor(altered: "Altered", name: Site) -> Weight:
    """What the variant reads in place of a weight."""
    weights, source = altered.probe.weights, altered.get(SOURCE, name)
    if source is None:
        is_map = weights[name].ndim == 2 and ".embedding." not in name
        return (
            np.eye(len(weights[name]), dtype=np.float32) if is_map else neutral(name, weights[name])
        )
    if source.layer is not None and "relative_bias" not in source:
        source = altered.get(LAYER, source.lineage[2]) + f".{source.role}"
    if source not in weights:  # it is taken from a layer of another kind
        return np.full(1, np.nan)
    found = weights[source].T if name == "output.weight" != source else weights[source]
    is_turned = altered.get(TRANSPOSED, name) and not is_blank(found)
    return found.reshape(found.shape[::-1]).T if is_turned else found


def is_silent(altered: "Altered", sublayer: Site) -> bool:
    """Whether it is skipped, or ends in maps whose tensors are all zero."""
    last = _last_maps(altered.config, sublayer)
    is_zero = bool(last) and all(is_blank(tensor(altered, name)) for name in last)
    return is_zero or bool(altered.get(SKIPPED, sublayer))


def _ends_sublayer(name: str) -> bool:
    return name.endswith((".output.weight", ".output.bias"))


@lru_cache(maxsize=1024)
def _last_maps(config: TransformerConfig, sublayer: Site) -> list[Site]:
    return [name for name in _weights(config) if sublayer in name.lineage and _ends_sublayer(name)]


def _load(place: Place, _: object) -> None:
    """Of a weight, or of all those of a layer."""
    altered, site = place.altered, place.site
    names = [site] if site.role else [x for x in _weights(altered.config) if site in x.lineage]
    for name in (name for name in names if altered.idle.isdisjoint(name.lineage)):
        weight, holders = altered.loadable(name, tensor(altered, name)), [name]
        if weight.shape != altered.probe.weights[name].shape:
            raise Impossible
        if "relative_bias" in name:  # which the stack's layers share
            holders = [
                layer + f".{name.role}" for layer in sites.layers_of(altered.config, name.stack)
            ]
        for holder in (x for x in holders if altered.idle.isdisjoint(x.lineage)):
            place.copy.set(holder, weight)


SOURCE = Fault(
    sites=_weights,
    default=_stored_as,
    apply=_load,
    cause="unused-weight",
    does={
        "no bias": Words("missing-bias", "leaves out a bias", "load the bias and add it"),
        "left out": "never applies a tensor",
        "swapped": Words("swapped-weights", "swaps tensors", _OWN_TENSORS),
        "borrowed": "reads one tensor in place of another, which it never reads",
    },
    fix="load each tensor into the module of that name, and call each module once",
    candidates=lambda _: (),
    settings=_tensor_settings,
    is_switch=True,
    is_read_when_idle=lambda name: _ends_sublayer(name) or name.endswith("relative_bias.weight"),
)
LAYER = Fault(
    sites=sites.layers,
    default=lambda _, layer: layer,
    apply=_load,
    cause="shared-layers",
    does={
        "borrowed": "repeats one layer's weights",
        "swapped": Words("swapped-weights", "swaps layers", _OWN_TENSORS),
    },
    fix="build each layer apart, with its own weights: [layer] * n repeats one object",
    candidates=lambda _: (),
    is_switch=True,
)
TRANSPOSED = Fault(
    sites=_matrices,
    apply=_load,
    is_read=lambda altered, name: not is_blank(tensor(altered, name)),
    cause="transposed-weight",
    does={True: "reads a matrix with its axes swapped"},
    fix="matrices come as (in, out) and nn.Linear stores (out, in): transpose, do not reshape",
    candidates=lambda _: (),
    is_read_when_idle=lambda name: "relative_bias" in name,
)
SKIPPED = Fault(
    sites=lambda config: [s + end for s in sites.all_sublayers(config) for end in ("", "_norm")],
    apply=lambda *_: None,  # it is then idle
    cause="unused-weight",
    does={True: "skips a step"},
    fix="apply every part of every layer",
    candidates=lambda _: (),
    is_switch=True,
    is_read_when_idle=always,
)

REPLACING = (SOURCE, LAYER)  # whose values name another site
ON_TENSORS = (SOURCE, LAYER, TRANSPOSED, SKIPPED)


def how_replaced(variant: Variant, fault: Fault, site: Site) -> str:
    """The key of `fault.does` for what the variant reads at a site."""
    if variant[fault, site] is None:
        weight = variant.get((fault, Site(site.removesuffix("bias") + "weight")), site)
        return "no bias" if site.endswith(".bias") and weight else "left out"
    elsewhere = any(key[0] is fault and other == site for key, other in variant.items())
    return "swapped" if elsewhere else "borrowed"


def combinations(config: TransformerConfig) -> Iterator[Change]:
    yield from _layer_changes(config)
    yield from _TensorChanges(config)


def _layer_changes(config: TransformerConfig) -> Iterator[Change]:
    def skip(layers: list[Site]) -> Change:
        prefixes = tuple(f"{layer}." for layer in layers)
        return at((s for s in SKIPPED.sites(config) if s.startswith(prefixes)), {SKIPPED: True})

    stacks = [sites.layers_of(config, stack) for stack in config.stacks]
    for chosen in (stacks, *([layers] for layers in stacks)):
        for index in (0, -1):
            yield {(LAYER, layer): layers[index] for layers in chosen for layer in layers}
        yield {
            (LAYER, layer): other
            for layers in chosen
            for layer, other in zip(layers, layers[::-1], strict=True)
        }
        for kept in (slice(-1), slice(1, None)):  # only the last layer counts, or only the first
            yield skip([layer for layers in chosen for layer in layers[kept]])
        yield skip([layers[-1] for layers in chosen])
    for layers in stacks:
        for one, other in permutations(layers, 2):
            yield {(LAYER, one): other, (LAYER, other): one}
            yield {(LAYER, one): other}
    for scope, ends in product(
        scopes(sites.all_sublayers(config)), (["_norm"], [""], ["", "_norm"])
    ):
        yield at((site + end for site in scope for end in ends), {SKIPPED: True})


class _TensorChanges:
    """Tensors that are transposed, left out or exchanged, where their shapes allow it."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config, self.shapes = config, weight_shapes(config)
        self.sublayers = list(sites.all_sublayers(config))

    def __iter__(self) -> Iterator[Change]:
        yield from self.by_kind()
        for scope in scopes(self.sublayers):
            yield from self.within_attention([site for site in scope if site.is_attention])
            yield from self.within_feed_forward([site for site in scope if not site.is_attention])
            gains, biases = ([s + f"_norm.{end}" for s in scope] for end in ("weight", "bias"))
            yield from map(self.left_out, (gains + biases, gains, biases))
            yield self.read(zip(gains + biases, biases + gains, strict=True))
        yield from self.between_sublayers()
        yield from self.between_tables()

    def read(self, pairs: Iterable[tuple[Site, Site | None]]) -> Change:
        """Each first tensor is replaced by the second, where both exist and fit."""
        shapes = self.shapes
        return {
            (SOURCE, name): other
            for name, other in pairs
            if name in shapes and (other is None or shapes.get(other) == shapes[name])
        }

    def left_out(self, names: Iterable[Site]) -> Change:
        return self.read((name, None) for name in names)

    def transposed(self, modules: Iterable[Site]) -> Change:
        names = (module + ".weight" for module in modules)
        return at((name for name in names if name in self.shapes), {TRANSPOSED: True})

    def exchanges(
        self, pairs: Sequence[tuple[Site, Site]], borrow: bool = True
    ) -> Iterator[Change]:
        """Between modules: their weights and biases, their weights, their biases."""
        for ends in ((".weight", ".bias"), (".weight",), (".bias",)):
            forth = [(a + end, b + end) for a, b in pairs for end in ends]
            back = [(b, a) for a, b in forth]
            yield from map(self.read, (forth + back, forth, back) if borrow else (forth + back,))

    def by_kind(self) -> Iterator[Change]:
        names, matrices = [Site(name) for name in self.shapes], _matrices(self.config)
        biases = [name for name in names if name.endswith(".bias")]
        yield at((name for name in matrices if "relative" not in name), {TRANSPOSED: True})
        yield self.left_out(name for name in biases if "norm" not in name)
        yield self.left_out(biases)
        yield self.left_out(name for name in names if "norm." in name)
        yield self.left_out(name for name in biases if "norm" in name)
        yield self.left_out(filter(is_gain, names))
        for name in names:
            if len(self.shapes[name]) == 1 or name.endswith("types.weight"):
                yield self.left_out([name])
            if name.endswith(("output.weight", "relative_bias.weight")):
                yield {(TRANSPOSED, name): True}
            if is_gain(name):
                bias = Site(name.removesuffix("weight") + "bias")
                yield from (self.left_out([name, bias]), self.read([(name, bias), (bias, name)]))

    def within_attention(self, attentions: list[Site]) -> Iterator[Change]:
        qkv = PROJECTIONS[:3]
        for parts in (PROJECTIONS, qkv, *zip(PROJECTIONS), ("key", "value"), ("query", "key")):
            modules = [site + f".{part}" for site in attentions for part in parts]
            yield self.transposed(modules)
            yield self.left_out(module + ".bias" for module in modules)
            yield self.left_out(module + end for module in modules for end in (".weight", ".bias"))
        for one, other in (*subsets(PROJECTIONS, 2), ("query_norm", "key_norm")):
            yield from self.exchanges([(s + f".{one}", s + f".{other}") for s in attentions])
        for order in (qkv[1:] + qkv[:1], qkv[2:] + qkv[:2], qkv[:1] * 3):
            turns = product(attentions, zip(qkv, order, strict=True), ("weight", "bias"))
            yield self.read((s + f".{a}.{end}", s + f".{b}.{end}") for s, (a, b), end in turns)

    def within_feed_forward(self, feed_forwards: list[Site]) -> Iterator[Change]:
        for parts in (_DENSE, *zip((*_DENSE, "router"))):
            modules = [site + f".{part}" for site in feed_forwards for part in parts]
            yield self.transposed(modules)
            yield self.left_out(module + ".bias" for module in modules)

    def between_sublayers(self) -> Iterator[Change]:
        roles = dict.fromkeys(f".{site.role}" for site in self.sublayers)
        for scope, (one, other) in product(scopes(sites.layers(self.config)), subsets(roles, 2)):
            pairs = [(layer + one, layer + other) for layer in scope]
            for ends in product(("_norm", "_output_norm"), repeat=2):
                yield from self.exchanges([(a + ends[0], b + ends[1]) for a, b in pairs])
            if ".feed_forward" not in (one, other):
                parts = [f".{part}" for part in PROJECTIONS]
                yield from self.exchanges([(a + p, b + p) for a, b in pairs for p in parts])
        for first, second in subsets(self.sublayers, 2):
            is_near = len(self.sublayers) <= _FEW_SUBLAYERS or first.stack == second.stack
            if first.is_attention == second.is_attention and is_near:
                parts = [f".{part}" for part in (PROJECTIONS if first.is_attention else _DENSE)]
                pairs = [(first + part, second + part) for part in parts]
                yield from self.exchanges(pairs)
                for pair in [*pairs, (first + "_norm", second + "_norm")]:
                    yield from self.exchanges([pair], borrow=False)

    def between_tables(self) -> Iterator[Change]:
        encoder, decoder = sites.STACKS.values()
        bias = ".layers.0.self_attention.kernel.relative_bias"
        for part in (".embedding.tokens", ".embedding.positions", ".embedding.norm", ".norm", bias):
            yield from self.exchanges([(encoder + part, decoder + part)])
        if "output.weight" in self.shapes:
            yield {(SOURCE, OUTPUT + ".weight"): sites.token_table(self.config, "decoder")}
