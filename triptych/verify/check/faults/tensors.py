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
from triptych.verify.check.sites import OUTPUT, Scope, Site, is_gain, scopes
from triptych.verify.check.spelling import named_values
from triptych_specs.config import TransformerConfig
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weight

if TYPE_CHECKING:
    from triptych.verify.check.altered import Altered

PROJECTIONS = ("query", "key", "value", "output")
_OWN_TENSORS = "give each module its own tensors"
_FEW_SUBLAYERS = 16  # up to so many, tensors are also exchanged between the stacks


@lru_cache(maxsize=64)
def _weights(config: TransformerConfig) -> list[Site]:
    """The stored ones, and those that a tied table stands for."""
    tied = [f"{site}.tokens.weight" for site in sites.embeddings(config)]
    tied += [f"{site}.weight" for site in sites.output(config)]
    return [Site(name) for name in dict.fromkeys([*weight_shapes(config), *tied])]


def _stored_as(config: TransformerConfig, name: Site) -> Site:
    if name.role == "embedding.tokens.weight" or (name == "output.weight" and config.ties_output):
        return sites.token_table(config, name.stack)
    return name


def _tensor_settings(
    config: TransformerConfig, source: Site | None, _: object
) -> Iterator[Settings]:
    if source is not None:
        yield from ({"tie_embeddings": tie} for tie in named_values("tie_embeddings"))
        return
    biases = [field for field, x in config if field.endswith("_bias") and x is not False]
    for count in range(len(biases)):
        yield from (dict.fromkeys(fields, False) for fields in subsets(biases, count + 1))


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
        self.parts, self.matrices = sites.all_sublayers(config), set(_matrices(config))
        self.modules = [
            Site(x.removesuffix(".weight")) for x in self.shapes if x.endswith(".weight")
        ]

    def __iter__(self) -> Iterator[Change]:
        norms = [x for x in self.modules if x.endswith("norm")]
        maps = [x for x in self.modules if x + ".weight" in self.matrices and "relative" not in x]
        outer = [x for x in norms + maps if x.layer is None]
        around = ([site + "_norm" for site in scope] for scope in scopes(self.parts))
        for modules in (maps, maps + norms, norms, *zip(outer), *around):
            yield from self.misread(modules)
        for name, shape in self.shapes.items():
            if len(shape) == 1 or name.endswith("types.weight"):
                yield self.read([(Site(name), None)])
        for kind in dict.fromkeys(map(type, self.parts.values())):
            for scope in scopes(site for site, part in self.parts.items() if type(part) is kind):
                yield from self.within(scope)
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

    def misread(self, modules: Sequence[Site]) -> Iterator[Change]:
        """Transposed, left out in part or whole, or with gain and bias exchanged."""
        weights, biases = ([x + end for x in modules] for end in (".weight", ".bias"))
        yield at(filter(self.matrices.__contains__, weights), {TRANSPOSED: True})
        skippable = [name for name in weights if len(set(self.shapes.get(name, ()))) == 1]
        for names in (biases, skippable + biases, filter(is_gain, weights)):
            yield self.read((name, None) for name in names)
        yield self.read(zip(weights + biases, biases + weights, strict=True))

    def exchanges(
        self, pairs: Sequence[tuple[Site, Site]], borrow: bool = True
    ) -> Iterator[Change]:
        """Between modules: their weights and biases, their weights, their biases."""
        for ends in ((".weight", ".bias"), (".weight",), (".bias",)):
            forth = [(a + end, b + end) for a, b in pairs for end in ends]
            back = [(b, a) for a, b in forth]
            yield from map(self.read, (forth + back, forth, back) if borrow else (forth + back,))

    def within(self, scope: Scope) -> Iterator[Change]:
        """In sublayers of one kind. Modules of one name, as in its experts, go together."""
        named: dict[str, list[Site]] = {}
        for site, module in product(scope, self.modules):
            if module.startswith(site):
                named.setdefault(module.removeprefix(site).rpartition(".")[2], []).append(module)
        maps = [x.name.rpartition(".")[2] for x in self.parts[scope[0]].maps()]
        inputs, qkv = [name for name in maps if name != "output"], PROJECTIONS[:3]
        for names in (maps, inputs, *zip(named), qkv[1:], qkv[:2]):
            yield from self.misread([module for name in names for module in named.get(name, ())])
        for ones, others in subsets(named.values(), 2):
            if self.shapes[ones[0] + ".weight"] == self.shapes[others[0] + ".weight"]:
                yield from self.exchanges(list(zip(ones, others, strict=False)))
        for order in (qkv[1:] + qkv[:1], qkv[2:] + qkv[:2], qkv[:1] * 3):
            turns = product(scope, zip(qkv, order, strict=True), ("weight", "bias"))
            yield self.read((s + f".{a}.{end}", s + f".{b}.{end}") for s, (a, b), end in turns)

    def between_sublayers(self) -> Iterator[Change]:
        roles = dict.fromkeys(f".{site.role}" for site in self.parts)
        for scope, (one, other) in product(scopes(sites.layers(self.config)), subsets(roles, 2)):
            pairs = [(layer + one, layer + other) for layer in scope]
            for ends in product(("_norm", "_output_norm"), repeat=2):
                yield from self.exchanges([(a + ends[0], b + ends[1]) for a, b in pairs])
            if ".feed_forward" not in (one, other):
                yield from self.exchanges([x for a, b in pairs for x in self.twins(a, b)])
        for first, second in subsets(self.parts, 2):
            is_near = len(self.parts) <= _FEW_SUBLAYERS or first.stack == second.stack
            if type(self.parts[first]) is type(self.parts[second]) and is_near:
                yield from self.exchanges(pairs := self.twins(first, second))
                for pair in [*pairs, (first + "_norm", second + "_norm")]:
                    yield from self.exchanges([pair], borrow=False)

    def twins(self, one: Site, other: Site) -> list[tuple[Site, Site]]:
        maps = self.parts[one].maps() if one in self.parts else []
        return [(one + f".{x.name}", other + f".{x.name}") for x in maps]

    def between_tables(self) -> Iterator[Change]:
        encoder, decoder = sites.STACKS.values()
        bias = ".layers.0.self_attention.kernel.relative_bias"
        for part in (".embedding.tokens", ".embedding.positions", ".embedding.norm", ".norm", bias):
            yield from self.exchanges([(encoder + part, decoder + part)])
        if "output.weight" in self.shapes:
            yield {(SOURCE, OUTPUT + ".weight"): sites.token_table(self.config, "decoder")}
