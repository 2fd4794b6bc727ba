"""Where a port is NaN, and whether a query with no key accounts for it."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool

from triptych.verify.check import sites
from triptych.verify.check.altered import Altered
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.faults import masks
from triptych.verify.check.faults.fault import Variant, at, everywhere
from triptych.verify.check.faults.place import Impossible
from triptych.verify.check.port import Port
from triptych.verify.check.probes import TOLERANCE, Output, Probe
from triptych.verify.check.result import Cause
from triptych_specs.config import TransformerConfig

Places = dict[Probe, Bool[np.ndarray, "batch len"]]


def banned(port: Port, output: Output) -> Bool[np.ndarray, " width"]:
    """The tokens that a model rules out by design, with a logit that is always -inf."""
    columns = np.asarray(np.isneginf(output).all(axis=(0, 1)))
    return columns & (port.is_model and not columns.all())


def nan_probes(comparison: Comparison, probes: Iterable[Probe] | None = None) -> Places:
    """The real positions at which the port is not finite; by default, under ordinary weights."""
    found = {}
    if probes is None:
        whole = comparison.probes.whole({}, not comparison.port.is_model)
        probes = (probe for probe in whole if probe.tolerance == TOLERANCE)
    for probe in probes:
        if (output := comparison.output(probe)) is not None:
            kept = output[..., ~banned(comparison.port, output)]
            found[probe] = probe.real & ~np.isfinite(kept).all(axis=2)
    return {probe: where for probe, where in found.items() if where.any()}


def nan_cause(
    raw: Comparison, comparison: Comparison, variant: Variant, long_rows: list[Probe]
) -> tuple[Cause | None, list[Probe]]:
    """The cause, and the probes whose NaN is not where a query with no key would spread it."""
    config, found = raw.config, nan_probes(raw)
    stray = [] if raw.probes.medium in found else _nan_without_padding(comparison, long_rows)
    if not found:
        return None, stray
    variant = _in_every_layer(variant, comparison.config, config)
    spreading = {**variant, **everywhere(config, {masks.EMPTY_ROW: "nan"})}
    hiding = _hidden_queries(raw, spreading, found)
    explained = {}
    for probe, expected in _spread({**hiding, **spreading}, found).items():
        if (found[probe] & ~expected).any() and not comparison.port.row_by_row:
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
    if raw.probes.ordinary in explained:
        return Cause("masked-row-nan", does, evidence, fix, np.inf), stray
    does += ", which matters only if a row begins with padding"
    return Cause("masked-row-nan", does, evidence, fix, 0.0, deliberate=raw.port.is_model), stray


def _nan_without_padding(comparison: Comparison, long_rows: list[Probe]) -> list[Probe]:
    """Where a plain row is finite, no mask can account for NaN on a long or a faint one."""
    if comparison.port.is_model:  # its longest row is unknown, and JAX gives NaN beyond a table
        long_rows = list(filter(comparison.usable, long_rows))
    faint = [x for x in comparison.probes.whole({}, False) if x.tolerance > TOLERANCE]
    return [] if comparison.noise else list(nan_probes(comparison, faint + long_rows))


def _spread(variant: Variant, found: Places) -> Places:
    """The real positions at which the variant is NaN, on the probes that it can run."""
    expected = {}
    for probe in found:
        try:
            output = Altered(variant, probe).output()
        except Impossible:
            continue
        expected[probe] = probe.real & np.isnan(output).any(axis=2)
    return expected


def _hidden_queries(raw: Comparison, spreading: Variant, found: Places) -> Variant:
    """Masks over padded queries, if they make just the port's NaN. Nothing else can show them."""
    probe = raw.probes.ordinary
    if probe not in found:
        return {}
    for scope in ((), *sites.scopes(sites.self_attentions(raw.config))):
        hiding = at(scope, {masks.PADDING: "queries too"})
        expected = _spread({**hiding, **spreading}, {probe: found[probe]})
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
        (fault, sites.Site(site.replace("decoder.layers.0", f"decoder.layers.{index}"))): value
        for (fault, site), value in variant.items()
        for index in range(full.num_decoder_layers)
    }
