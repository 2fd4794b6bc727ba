"""The places in a model at which a port can differ from the reference."""

from collections.abc import Iterable, Mapping
from functools import cache, cached_property, lru_cache
from typing import Self

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import Layer, describe_layers
from triptych_specs.parts.attention import Attention
from triptych_specs.parts.description import Part

Scope = tuple["Site", ...]


class Site(str):
    """A trace or weight name that knows its stack, its layer and its role there."""

    stack: Stack  # the output layer is the decoder's
    layer: int | None
    role: str

    def __new__(cls, name: str) -> Self:
        site = super().__new__(cls, name)
        site.stack = "encoder" if name.startswith("encoder") else "decoder"
        site.layer, site.role = None, name.removeprefix(f"{site.stack}.")
        if site.role.startswith("layers."):
            index, _, site.role = site.role.removeprefix("layers.").partition(".")
            site.layer = int(index)
        return site

    def __add__(self, suffix: str) -> "Site":
        return _joined(self, suffix)

    @cached_property
    def lineage(self) -> "Scope":
        """The parts that hold it, from the outermost, and then itself."""
        steps = self.split(".")
        return tuple(Site(".".join(steps[: end + 1])) for end in range(len(steps)))

    @property
    def is_attention(self) -> bool:
        return self.role.endswith("attention")

    @property
    def key_stack(self) -> Stack:
        """The stack whose tokens are an attention's keys."""
        return "encoder" if self.role == "cross_attention" else self.stack


@cache
def _joined(site: Site, suffix: str) -> Site:
    return Site(f"{site}{suffix}")


OUTPUT = Site("output")
STACKS: dict[Stack, Site] = {"encoder": Site("encoder"), "decoder": Site("decoder")}


def layers_of(config: TransformerConfig, stack: Stack) -> list[Site]:
    return [STACKS[stack] + f".layers.{index}" for index in range(config.num_layers(stack))]


def layers(config: TransformerConfig) -> list[Site]:
    return [layer for stack in config.stacks for layer in layers_of(config, stack)]


def config_at(config: TransformerConfig, site: Site) -> TransformerConfig:
    """The config as a site's layer has it."""
    return config if site.layer is None else _of_layer(config, site.layer)


_of_layer = lru_cache(maxsize=256)(TransformerConfig.of_layer)


@lru_cache(maxsize=64)
def all_sublayers(config: TransformerConfig) -> Mapping[Site, Part]:
    return {
        site + f".{part.name}": part
        for stack in config.stacks
        for site, layer in zip(
            layers_of(config, stack), describe_layers(config, stack), strict=True
        )
        for part in layer.sublayers
    }


def attentions(config: TransformerConfig) -> list[Site]:
    """The sublayers that weigh keys by a softmax."""
    return [s for s, part in all_sublayers(config).items() if "weights" in part.kernel_results]


def plain_attentions(config: TransformerConfig) -> list[Site]:
    """Of those, the ones whose queries, keys and values are each one linear map."""
    return [site for site, part in all_sublayers(config).items() if type(part) is Attention]


def self_attentions(config: TransformerConfig) -> list[Site]:
    return [site for site in attentions(config) if site.role == "self_attention"]


def cross_attentions(config: TransformerConfig) -> list[Site]:
    return [site for site in all_sublayers(config) if site.role == "cross_attention"]


def feed_forwards(config: TransformerConfig) -> list[Site]:
    return [site for site in all_sublayers(config) if not site.is_attention]


@lru_cache(maxsize=64)
def routers(config: TransformerConfig) -> list[Site]:
    return [site for site in feed_forwards(config) if config_at(config, site).num_experts]


def embeddings(config: TransformerConfig) -> list[Site]:
    return [STACKS[stack] + ".embedding" for stack in config.stacks]


def embedding_norms(config: TransformerConfig) -> list[Site]:
    return [site + ".norm" for site in embeddings(config)]


def final_norms(config: TransformerConfig) -> list[Site]:
    return [STACKS[stack] + ".norm" for stack in config.stacks]


@lru_cache(maxsize=64)
def norms(config: TransformerConfig) -> Mapping[Site, str]:
    """The kind of each. Also those that the config lacks: a port may apply them without weights."""
    inside = [site + f".{x}_norm" for site in plain_attentions(config) for x in ("query", "key")]
    kinds = dict.fromkeys([*embedding_norms(config), *final_norms(config)], config.norm)
    for site, part in all_sublayers(config).items():
        before, after = Layer(site.stack, part.config).norms_around(part)
        kinds |= {site.lineage[-2] + f".{norm.name}": norm.kind for norm in before + after}
        kinds |= {site + f".{norm.name}": norm.kind for norm in part.norms()}
    return kinds | dict.fromkeys(inside, config.norm)


def output(config: TransformerConfig) -> list[Site]:
    return [OUTPUT] if config.predicts_tokens else []


def token_table(config: TransformerConfig, stack: Stack) -> Site:
    return STACKS["encoder" if config.shares_token_table else stack] + ".embedding.tokens.weight"


def relative_table(stack: Stack) -> Site:
    return STACKS[stack] + ".layers.0.self_attention.kernel.relative_bias.weight"


def is_gain(name: str) -> bool:
    return name.endswith("norm.weight")


def scopes(sites: Iterable[Site]) -> list[Scope]:
    """The sets of sites that one line of code is likely to serve, widest first."""
    sites = list(sites)
    found: dict[Scope, None] = {}
    for shared in ("", "stack", "role", "stack role", "stack layer", "stack layer role"):
        alike: dict[tuple[object, ...], list[Site]] = {}
        for site in sites:
            alike.setdefault(tuple(getattr(site, x) for x in shared.split()), []).append(site)
        found |= dict.fromkeys(map(tuple, alike.values()))
    return list(found)
