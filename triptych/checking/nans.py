"""Where a port is NaN, and whether a query with no key accounts for it."""

import numpy as np
from jaxtyping import Bool

from triptych.checking.knobs import Variant, scopes
from triptych.checking.lab import Lab
from triptych.checking.moves import sites_of
from triptych.checking.probes import TOLERANCE, Probe
from triptych.checking.result import Cause
from triptych.checking.variant import Impossible, Run
from triptych_specs.config import TransformerConfig

Places = dict[Probe, Bool[np.ndarray, "batch len"]]


def nan_probes(lab: Lab) -> Places:
    """The real positions at which the port is not finite."""
    found = {}
    for probe in lab.ladder.whole({}, lab.port.follows_config):
        output = lab.output(probe)
        if output is not None and probe.tolerance == TOLERANCE:
            found[probe] = probe.real & ~np.isfinite(output).all(axis=2)
    return {probe: where for probe, where in found.items() if where.any()}


def nan_cause(raw: Lab, lab: Lab, variant: Variant) -> tuple[Cause | None, list[Probe]]:
    """The cause, and the probes whose NaN is not where a query with no key would spread it."""
    config, found = raw.config, nan_probes(raw)
    variant = _in_every_layer(variant, lab.config, config)
    spreading = {**variant, **{("empty", site): "nan" for site in sites_of(config, "empty")}}
    hiding = _hidden_queries(raw, spreading, found)
    explained, stray = {}, []
    for probe, expected in _spread(config, {**hiding, **spreading}, found).items():
        if (found[probe] & ~expected).any() and not lab.port.row_by_row:
            stray.append(probe)
        elif (found[probe] & expected).any():
            explained[probe] = found[probe]
    if not explained:
        return None, stray
    probe, where = next(iter(explained.items()))
    label = probe.label if (where & probe.defined).any() else "a source that is all padding"
    evidence = (
        f"on {label}, {where.sum()} real positions are NaN, all of them where the reference is "
        f"if it {'hides padded queries too and ' * bool(hiding)}takes the softmax of a row of -inf"
    )
    fix = "fill with the dtype's lowest value, not -inf, or zero such a query's weights"
    fix = "mask padded keys only, not padded queries; " * bool(hiding) + fix
    does = "lets NaN from a query with no visible key reach real positions"
    size = np.inf if raw.ladder.ordinary in explained else 0.0
    return Cause("masked-row-nan", does, evidence, fix, size), stray


def _spread(config: TransformerConfig, variant: Variant, found: Places) -> Places:
    """The real positions at which the variant is NaN, on the probes that it can run."""
    expected = {}
    for probe in found:
        try:
            output = Run(config, variant, probe).output()
        except Impossible:
            continue
        expected[probe] = probe.real & np.isnan(output).any(axis=2)
    return expected


def _hidden_queries(raw: Lab, spreading: Variant, found: Places) -> Variant:
    """Masks over padded queries, if they make just the port's NaN. Nothing else can show them."""
    probe = raw.ladder.ordinary
    if probe not in found:
        return {}
    sites = [site for site in sites_of(raw.config, "padding") if site.endswith("self_attention")]
    for scope in ((), *scopes(sites)):
        hiding = {("padding", site): "queries too" for site in scope}
        expected = _spread(raw.config, {**hiding, **spreading}, {probe: found[probe]})
        if expected and np.array_equal(expected[probe], found[probe]):
            return hiding
    return {}


def _in_every_layer(
    variant: Variant, shallow: TransformerConfig, full: TransformerConfig
) -> Variant:
    """A variant that was found with one decoder layer, for the whole model."""
    if shallow == full:
        return variant
    return {
        (knob, site.replace("decoder.layers.0", f"decoder.layers.{index}")): value
        for (knob, site), value in variant.items()
        for index in range(full.num_decoder_layers)
    }
