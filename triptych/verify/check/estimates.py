"""Values that an experiment reads off a port, where a search would have to stumble on them.

They are only where the search starts: the probes still decide.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from triptych.verify.check import sites
from triptych.verify.check.behaviour import change
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.faults.embeddings import LOGIT_CAP
from triptych.verify.check.faults.fault import Change, everywhere, in_each_scope
from triptych.verify.check.faults.masks import WINDOW
from triptych.verify.check.faults.norms import GAIN_OFFSET
from triptych.verify.check.isolation import HUGE
from triptych.verify.check.probes import Probe, neutral, with_other_token
from triptych.verify.check.sites import is_gain


def logit_cap(comparison: Comparison) -> Change:
    """Under a huge output matrix, capped logits all lie at plus or minus the cap."""
    config, probe = comparison.config, comparison.probes.ordinary
    if not config.predicts_tokens or comparison.softmax:
        return {}
    name = sites.token_table(config, "decoder") if config.ties_output else "output.weight"
    weights = comparison.port.constrain(probe.weights | {name: probe.weights[name] * HUGE})
    output = comparison.output(replace(probe, weights=weights, whole=False))
    if output is None or not 0 < (largest := np.abs(output[probe.real]).max()) < np.inf:
        return {}
    is_capped = np.median(np.abs(output[probe.real])) > largest * 0.9999
    return everywhere(config, {LOGIT_CAP: float(f"{largest:.6g}") if is_capped else None})


def gain_offset(comparison: Comparison) -> Change:
    """The stored gain at which the norms give zeros, so that no sublayer's matrices matter."""
    probe = comparison.probes.ordinary
    bare = {n: neutral(n, w) if w.ndim == 1 else w for n, w in probe.weights.items()}
    others = {n: w[::-1] for n, w in bare.items() if n.endswith(("value.weight", "hidden.weight"))}
    for offset in (0, 1, -1):
        gains = {name: np.full_like(w, -offset) for name, w in bare.items() if is_gain(name)}
        one, other = (
            comparison.output(replace(probe, weights=comparison.port.constrain(w), whole=False))
            for w in (bare | gains, bare | gains | others)
        )
        if one is not None and other is not None and not change(one, other, probe.real):
            return everywhere(comparison.config, {GAIN_OFFSET: offset})
    return {}


def windows(comparison: Comparison, row: Probe) -> Iterator[Change]:
    """How far the first token of an unpadded row reaches, through each self-attention alone."""
    config, stack = comparison.config, comparison.config.stacks[-1]
    sizes = {}
    for site in (site for site in sites.self_attentions(config) if site.stack == stack):
        on = (f"{site}.value", f"{site}.output")
        probe = comparison.probes.only(f"the reach of {site}", on, (site,))
        probe = replace(probe, ids=row.ids)
        one, other = (comparison.output(x) for x in (probe, with_other_token(probe, 0)))
        if one is None or other is None:
            return
        reach = int(np.flatnonzero((one[0] != other[0]).any(axis=1)).max(initial=0)) + 1
        sizes[site.layer] = reach if 1 < reach < one.shape[1] else None
    if any(sizes.values()):
        every = sites.self_attentions(config)
        for chosen in (every, [site for site in every if site.stack == stack]):
            yield {(WINDOW, site): sizes.get(site.layer) for site in chosen}
        yield from in_each_scope(config, ({WINDOW: n} for n in dict.fromkeys(sizes.values())))
