"""The ways in which a Transformer can differ from the reference.

A knob is one decision of the forward pass, such as what divides the attention scores. It is set
apart at each site where it applies, under that site's trace or weight name. A `Variant` holds the
settings that differ from the config's.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.shapes import sublayers, weight_shapes

Key = tuple[str, str]  # knob, site
Variant = Mapping[Key, Any]
Group = tuple[str, Any]  # the knob and the value that one cause has at all its sites


TENSOR_KNOBS = ("source", "layer", "transposed", "skipped")


def layer_sites(config: TransformerConfig, stack: Stack) -> list[str]:
    return [f"{stack}.layers.{index}" for index in range(config.num_layers(stack))]


def sublayer_sites(config: TransformerConfig) -> list[str]:
    return [
        f"{layer}.{sublayer}"
        for stack in config.stacks
        for layer in layer_sites(config, stack)
        for sublayer in sublayers(config, stack)
    ]


def key_stack(attention: str) -> Stack:
    """The stack whose tokens are an attention's keys."""
    return "encoder" if attention.startswith("encoder") or "cross" in attention else "decoder"


def is_gain(name: str) -> bool:
    return name.endswith("norm.weight")


@cache
def defaults(config: TransformerConfig) -> dict[Key, Any]:
    """Every knob at every site, set as the config asks."""
    sites: dict[str, dict[str, Any]] = {"output": {"logit_scale": 1.0}}
    norm = {"eps": config.layer_norm_eps, "variance": "plain"}
    for stack in config.stacks:
        sites[f"{stack}.embedding"] = {
            "token_scale": math.sqrt(config.d_model) if config.scale_embeddings else 1.0,
            "scaled_positions": False,
            "positions": config.positions,
            "base": 10000.0,
            "exponent": "paired",
            "offset": config.position_offset if config.positions == "learned" else 0,
            "counting": "columns",
        }
        sites[f"{stack}.embedding.norm"] = {"embedding_norm": config.embedding_norm, **norm}
        sites[f"{stack}.norm"] = {"final_norm": config.final_norm, **norm}
        sites |= {layer: {"layer": layer} for layer in layer_sites(config, stack)}
    for site in sublayer_sites(config):
        wiring = {"norm_first": config.norm_first, "residual": "plain", "skipped": False}
        sites[site] = wiring | _inner_defaults(config, site)
        sites[f"{site}_norm"] = {"skipped": False, **norm}
    for name in weight_shapes(config):
        sites[name] = {"source": name, "transposed": False}
    return {(knob, site): value for site, knobs in sites.items() for knob, value in knobs.items()}


def _inner_defaults(config: TransformerConfig, site: str) -> dict[str, Any]:
    if site.endswith("feed_forward"):
        return {"activation": config.activation, "activated_output": False}
    knobs = {
        "divisor": math.sqrt(config.d_head),
        "late_division": False,
        "heads": config.num_heads,
        "split": "plain",
        "merge": "plain",
        "softmax": "keys",
        "padding": "plain",
        "pad_id": "own",
        "padding_effect": "hides",
        "future": "causal" if key_stack(site) == "decoder" else "none",
        "future_effect": "hides",
        "join": "either",
        "empty": "zero",
        "across": False,
    }
    if site.endswith("cross_attention"):
        knobs |= {"queries": "decoder", "keys": "memory", "values": "memory"}
    return knobs


def changed(config: TransformerConfig, variant: Variant, move: Variant) -> Variant:
    """The variant with a move's settings, less those that are the config's own."""
    own = defaults(config)
    return {key: value for key, value in {**variant, **move}.items() if value != own[key]}


def without(variant: Variant, keys: Iterable[Key]) -> Variant:
    keys = set(keys)
    return {key: value for key, value in variant.items() if key not in keys}


def groups(variant: Variant) -> dict[Group, Variant]:
    """The variant's settings, gathered into what a person would call one difference."""
    found: dict[Group, dict[Key, Any]] = {}
    for (knob, site), value in variant.items():
        label = value
        if knob in ("source", "layer"):
            if value is None:
                weight = variant.get((knob, site.removesuffix("bias") + "weight"), site)
                label = "no bias" if site.endswith(".bias") and weight else "left out"
            else:  # swapped, if this site's own tensor is read somewhere else
                elsewhere = any(key[0] == knob and other == site for key, other in variant.items())
                label = "swapped" if elsewhere else "borrowed"
        found.setdefault((knob, label), {})[knob, site] = value
    return dict(found)


def scopes(sites: Iterable[str]) -> list[tuple[str, ...]]:
    """The sets of sites that one line of code is likely to serve, widest first."""
    sites = list(sites)
    found: dict[tuple[str, ...], None] = {}
    # Each of a site's stack, layer index and role is either fixed or free.
    for fixed in ((), (0,), (2,), (0, 2), (0, 1), (0, 1, 2)):
        alike: dict[tuple[str, ...], list[str]] = {}
        for site in sites:
            parts = coordinates(site)
            alike.setdefault(tuple(parts[index] for index in fixed), []).append(site)
        found |= dict.fromkeys(map(tuple, alike.values()))
    return list(found)


def coordinates(site: str) -> tuple[str, str, str]:
    """A site's stack, its layer index ("" outside the layers) and its role."""
    stack, _, rest = site.partition(".")
    if not rest.startswith("layers."):
        return stack, "", rest
    index, _, role = rest.removeprefix("layers.").partition(".")
    return stack, index, role
