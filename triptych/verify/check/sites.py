"""The places in a model at which a port can differ from the reference."""

from collections.abc import Iterable
from functools import cache
from typing import Self

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import sublayers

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


def all_sublayers(config: TransformerConfig) -> list[Site]:
    return [at + f".{name}" for at in layers(config) for name in sublayers(config, at.stack)]


def attentions(config: TransformerConfig) -> list[Site]:
    return [site for site in all_sublayers(config) if site.is_attention]


def self_attentions(config: TransformerConfig) -> list[Site]:
    return [site for site in all_sublayers(config) if site.role == "self_attention"]


def cross_attentions(config: TransformerConfig) -> list[Site]:
    return [site for site in all_sublayers(config) if site.role == "cross_attention"]


def feed_forwards(config: TransformerConfig) -> list[Site]:
    return [site for site in all_sublayers(config) if not site.is_attention]


def embeddings(config: TransformerConfig) -> list[Site]:
    return [STACKS[stack] + ".embedding" for stack in config.stacks]


def embedding_norms(config: TransformerConfig) -> list[Site]:
    return [site + ".norm" for site in embeddings(config)]


def final_norms(config: TransformerConfig) -> list[Site]:
    return [STACKS[stack] + ".norm" for stack in config.stacks]


def norms(config: TransformerConfig) -> list[Site]:
    """Also those that the config lacks, since a port may apply them without weights."""
    ends = ("_norm", "_output_norm") if config.sandwich_norm else ("_norm",)
    around = [site + end for site in all_sublayers(config) for end in ends]
    inside = [site + end for site in attentions(config) for end in (".query_norm", ".key_norm")]
    return [*embedding_norms(config), *final_norms(config), *around, *inside]


def output(config: TransformerConfig) -> list[Site]:
    return [OUTPUT] if config.has_decoder else []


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
