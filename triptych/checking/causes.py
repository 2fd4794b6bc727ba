"""From the variant that reproduces a port to the causes that a person reads."""

import math
from collections.abc import Sequence
from typing import Any

from impl_numpy.layers import ACTIVATIONS
from triptych.checking.knobs import (
    TENSOR_KNOBS,
    Variant,
    coordinates,
    defaults,
    groups,
    key_stack,
    without,
)
from triptych.checking.lab import Lab
from triptych.checking.moves import sites_of
from triptych.checking.probes import Probe
from triptych.checking.result import Cause, figure, keywords, set_options
from triptych.checking.sizes import right_padded, size_of
from triptych.checking.wording import words
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import first_few
from triptych_specs.shapes import weight_shapes

MASK_KNOBS = ("padding", "future", "pad_id", "join")
ROUNDING = 1e-12  # of float64, in which sizes are measured


def explain(lab: Lab, variant: Variant, matched: Sequence[Probe], complete: bool) -> list[Cause]:
    """One cause for each difference, with the probe that shows it best."""
    causes = []
    for part in _differences(lab, variant):
        config = lab.config
        named = {group: sites for group, sites in groups(part).items() if _speaks(group, part)}
        (knob, _), first = next(iter(named.items()))
        said = [words(config, *group) for group in named]
        settings = _settings(config, variant, part, lab.port.follows_config)
        fix = "; ".join(dict.fromkeys(one.fix for one in said))
        if settings:
            spell = set_options if lab.port.follows_config else keywords
            fix = f"pass {spell(settings)} if that is meant. Otherwise: {fix}"
        sites = _relevant(config, variant, knob, [site for _, site in first])
        does = " and ".join(one.does for one in said) + _place(config, variant, knob, first)
        size = size_of(config, lab.ladder.weights, part)
        if said[0].id == "padding-mask" and _needs_early_padding(lab, part, size):
            does, size = f"{does}, which matters only if padding comes before a real token", 0.0
        evidence = _evidence(lab, variant, part, matched, complete)
        causes.append(Cause(said[0].id, does, evidence, fix, size, tuple(sites), settings))
    return causes


def _differences(lab: Lab, variant: Variant) -> list[Variant]:
    """The variant's settings, one dict for each cause."""
    parts: dict[object, dict[Any, Any]] = {}
    for group, settings in groups(_own_settings(lab, variant)).items():
        knob, sites = group[0], frozenset(site for _, site in settings)
        if _speaks(group, variant):
            key = group if knob in TENSOR_KNOBS else (words(lab.config, *group).id, sites)
            parts.setdefault(key, {}).update(settings)
    # What has no words of its own goes with the difference that brought it about.
    spoken = {key for part in parts.values() for key in part}
    for (knob, site), value in without(variant, spoken).items():
        owners = ("heads",) if knob == "divisor" else ("keys", "softmax", *MASK_KNOBS)
        for part in parts.values():
            if any((owner, site) in part for owner in owners):
                part[knob, site] = value
    return list(parts.values())


def _own_settings(lab: Lab, variant: Variant) -> Variant:
    """Less the mask settings of an attention that runs across the batch, which is one cause."""
    across = {site for (_, site), value in variant.items() if value == "self only"}
    mixing = across if lab.port.row_by_row else set()
    return {
        key: value
        for key, value in variant.items()
        if key[1] not in mixing or key[0] not in MASK_KNOBS
    }


def _speaks(group: tuple[str, Any], variant: Variant) -> bool:
    """Whether a setting is a difference in its own right, and no mere consequence of another."""
    knob, value = group
    sites = [site for (name, site), other in variant.items() if (name, other) == group]
    if knob == "empty" or group == ("join", "sum"):
        return False
    if knob == "join":
        return not all(variant.get(("future", site)) == "inverted" for site in sites)
    if knob == "divisor":
        return not all(("heads", site) in variant for site in sites)
    if knob in MASK_KNOBS:
        return not all(variant.get(("keys", site)) == "decoder" for site in sites)
    return value is not None


def _relevant(
    config: TransformerConfig, variant: Variant, knob: str, sites: list[str]
) -> list[str]:
    """Less the norms that the model does not have."""
    settings = {**defaults(config), **variant}
    if knob not in ("eps", "variance"):
        return sites
    switches = ("final_norm", "embedding_norm")
    return [site for site in sites if all(settings.get((k, site), True) for k in switches)]


def _place(config: TransformerConfig, variant: Variant, knob: str, group: Variant) -> str:
    sites = _relevant(config, variant, knob, [site for _, site in group])
    every = _relevant(config, variant, knob, sites_of(config, knob))
    if knob in ("source", "layer") and None not in group.values():
        return f": {_replacements(config, group)}"
    if knob not in (*TENSOR_KNOBS, "padding", "future", "pad_id") and set(sites) >= set(every):
        return ""
    names = []
    for site in sites:
        stack, index, role = coordinates(site)
        alike = {other for other in every if coordinates(other)[::2] == (stack, role)}
        everywhere = index and len(alike) > 1 and alike <= set(sites)
        names.append(".".join(filter(None, [stack, "layers.*", role])) if everywhere else site)
    listed = first_few(dict.fromkeys(names), 6)
    return f": {listed}" if knob in TENSOR_KNOBS else f", in {listed}"


def _replacements(config: TransformerConfig, group: Variant) -> str:
    """Which tensor stands in for which, by whole modules and across layers where that holds."""
    pairs = {site: other for (_, site), other in group.items()}
    for site, other in list(pairs.items()):
        module, other_module = site.removesuffix(".weight"), other.removesuffix(".weight")
        if pairs.get(f"{module}.bias") == f"{other_module}.bias":
            del pairs[site], pairs[f"{module}.bias"]
            pairs[module] = other_module
    phrases: dict[frozenset[str], str] = {}
    for site, other in pairs.items():
        stack, index, _ = coordinates(site)
        verb = "with" if pairs.get(other) == site else "in place of"
        layers = (
            [f"{stack}.layers.{n}." for n in range(dict(config)[f"num_{stack}_layers"])]
            if index
            else []
        )
        here = f"{stack}.layers.{index}."
        if (
            len(layers) > 1
            and here in site
            and all(
                pairs.get(site.replace(here, layer)) == other.replace(here, layer)
                for layer in layers
            )
        ):
            site, other = (name.replace(here, f"{stack}.layers.*.") for name in (site, other))
        phrases.setdefault(frozenset((site, other)), f"{other} {verb} {site}")
    return first_few(phrases.values(), 4)


def _settings(
    config: TransformerConfig, variant: Variant, part: Variant, follows_config: bool
) -> dict[str, Any]:
    """The config fields that say the same as `part`, if there are any."""
    knobs = {knob for knob, _ in part}
    if knobs == {"source"}:
        return _tensor_settings(config, part)
    (knob, _), value = next(iter(part.items()))
    if knobs == {"heads", "divisor"}:
        divisor = math.sqrt(config.d_model // value)
        knobs = {knob} if all(v == divisor for (k, _), v in part.items() if k != knob) else knobs
    elif knob == "heads":
        return {}
    sites = {site for _, site in part}
    if len(knobs) > 1:
        return {}
    if (knob, value) == ("padding", "none") or (knob == "pad_id" and not follows_config):
        return _pad_settings(config, sites, None if value == "none" else value)
    if not sites >= set(_relevant(config, variant, knob, sites_of(config, knob))):
        return {}
    if knob in ("norm_first", "final_norm", "embedding_norm"):
        return {knob: value}
    if knob in ("eps", "heads"):
        return {"layer_norm_eps" if knob == "eps" else "num_heads": value}
    if (knob == "activation" and value in ACTIVATIONS) or str(value).startswith("sinusoidal"):
        return {knob: value}
    if knob == "token_scale" and value in (1, math.sqrt(config.d_model)):
        return {"scale_embeddings": value != 1}
    if knob == "offset" and config.positions == "learned" and value >= 0:
        rows = config.max_len + config.position_offset
        return {"position_offset": value, "max_len": rows - value}
    return {}


def _pad_settings(config: TransformerConfig, sites: set[str], pad_id: Any) -> dict[str, Any]:
    """A built model was never told a pad id, so any is right. A target needs none."""
    stacks = {key_stack(site) for site in sites}
    every = {site for site in sites_of(config, "pad_id") if key_stack(site) in stacks}
    # With no mask on the source, ordinary batches would come out wrong.
    if pad_id == "other" or (pad_id is None and (sites != every or "encoder" in stacks)):
        return {}
    return {
        "src_pad_id" if stack == "encoder" else "tgt_pad_id": pad_id for stack in sorted(stacks)
    }


def _tensor_settings(config: TransformerConfig, part: Variant) -> dict[str, Any]:
    names, shapes = {name for _, name in part}, set(weight_shapes(config))
    if names == {"output.weight"} and None not in part.values():
        return {
            "tie_embeddings": "all" if len(config.stacks) == 1 and config.has_encoder else "decoder"
        }
    if any(part.values()):
        return {}
    settings = {}
    for field in ("attention_bias", "feed_forward_bias", "output_bias"):
        biases = shapes - set(weight_shapes(config.replace(**{field: False})))
        # A key's bias moves all of a query's scores alike, so nothing can show whether it is used.
        if biases and all(name in names or name.endswith("key.bias") for name in biases):
            settings[field], names = False, names - biases
    return {} if names else settings


def _evidence(
    lab: Lab, variant: Variant, part: Variant, matched: Sequence[Probe], complete: bool
) -> str:
    rest = without(variant, part)
    witness = max(matched, key=lambda p: min(lab.fit(rest, p).error, 1e3) / lab.tolerance(p))
    ordinary = lab.ladder.ordinary
    if ordinary in matched and lab.fit(rest, ordinary).error > 10 * lab.tolerance(ordinary):
        witness = ordinary
    others = " and the other causes" if complete and len(_differences(lab, variant)) > 1 else ""
    return (
        f"with this{others}, the reference matches your port to "
        f"{figure(lab.error(variant, witness))} on {witness.label}; "
        f"without it, the error is {figure(lab.error(rest, witness))}"
    )


def _needs_early_padding(lab: Lab, part: Variant, size: float | None) -> bool:
    """Whether a difference in a padding mask leaves right-padded rows as they are."""
    if size is None or size > ROUNDING or any(knob == "pad_id" for knob, _ in part):
        return False
    probe = right_padded(lab.config, lab.ladder.weights)
    return all(probe.padding(key_stack(site)).any() for _, site in part)
