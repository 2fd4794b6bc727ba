"""What can still be said of a difference that no known fault reproduces."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from triptych.system.terminal import Progress
from triptych.verify.check import sites
from triptych.verify.check.altered import Altered
from triptych.verify.check.behaviour import change
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.faults import ignored
from triptych.verify.check.faults.fault import Variant, everywhere
from triptych.verify.check.probes import TOLERANCE, Probe, neutral, with_other_token
from triptych.verify.check.result import Cause
from triptych.verify.check.spelling import figure
from triptych_specs.errors import first_few
from triptych_specs.parts.attention import Attention
from triptych_specs.parts.experts import MixtureOfExperts
from triptych_specs.parts.feed_forward import FeedForward

MOST_SCANNED = 130  # tensors, each of which costs a call of the port
_WITH_FAULTS = (Attention, FeedForward, MixtureOfExperts)


def differs_on(failed: Sequence[Probe]) -> tuple[str, ...]:
    labels = list(dict.fromkeys(probe.label for probe in failed))
    return (*labels[:3], *([f"{len(labels) - 3} more probes"] if len(labels) > 3 else []))


def ruled_out(matched: Sequence[Probe], failed: Sequence[Probe]) -> Iterator[str]:
    good, bad = ({probe.focus[0] for probe in probes} for probes in (matched, failed))
    for kind in ("feed_forward", "self_attention", "cross_attention"):
        if right := sorted(part for part in good - bad if part.endswith(kind)):
            is_all = not any(part.endswith(kind) for part in bad)
            which = f"every {kind} sublayer" if is_all else first_few(right)
            yield f"{which}: each matches when switched on alone"
    if any(probe.label.startswith("the embedding") for probe in matched):
        yield "the last stack's embedding and the output layer: they match alone"


def unknown_parts(comparison: Comparison, failed: Sequence[Probe]) -> Iterator[str]:
    """A note on what is at work in the first probe that differs, and has no faults of its own."""
    config = comparison.config
    for probe in failed[:1]:
        parts = [
            x for s, x in sites.all_sublayers(config).items() if probe.whole or s in probe.focus
        ]
        names = [f"the {x.title.lower()}" for x in parts if type(x) not in _WITH_FAULTS]
        names += ["the task head"] * ("head" in probe.focus and config.num_labels > 0)
        for field in ignored.uncovered(config):
            other = comparison.fit(everywhere(config, {ignored.IGNORED: (field,)}), probe)
            names += [field] * (1e-3 < abs(other.score - comparison.fit({}, probe).score) < np.inf)
        if names:
            yield (
                f"The check cannot name a mistake within {first_few(dict.fromkeys(names), 6)}. "
                "The verdict holds all the same, and `triptych diff` can find the line."
            )


def future_leaks(comparison: Comparison, variant: Variant) -> Iterator[Cause]:
    """A later token that reaches an earlier one, where only a mask can be to blame."""
    port, probe = comparison.port, comparison.probes.ordinary
    if not comparison.config.has_decoder:
        return
    later, earlier = with_other_token(probe, -1), np.zeros_like(probe.real)
    earlier[0, :-1] = True
    moved = change(port.output(later), port.output(probe), earlier)
    ours = change(Altered(variant, later).output(), Altered(variant, probe).output(), earlier)
    if moved <= 3 * max(TOLERANCE, comparison.noise) or ours >= TOLERANCE:
        return
    silenced = {n: neutral(n, w) for n, w in probe.weights.items() if "self_attention.value" in n}
    before, after = (replace(p, weights=probe.weights | silenced) for p in (probe, later))
    if not change(port.output(before), port.output(after), earlier):
        evidence = (
            f"changing the last target token moves earlier positions by {figure(moved)}, "
            "and not at all with self-attention switched off"
        )
        does = "lets a later token reach an earlier one through self-attention"
        yield Cause("future-mask", does, evidence, "hide key k from query q where k > q", moved)


def padding_leaks(comparison: Comparison, variant: Variant) -> Iterator[Cause]:
    """A stack in which the port matches the variant until there is padding."""
    probe = comparison.probes.ordinary
    unpadded = replace(probe, ids=comparison.probes.tokens("none"))
    if not comparison.usable(unpadded) or not comparison.confirms(variant, unpadded):
        return
    for stack in (stack for stack in probe.ids if probe.padding(stack).any()):
        padded = replace(probe, ids=unpadded.ids | {stack: probe.ids[stack]})
        if comparison.usable(padded) and not comparison.confirms(variant, padded):
            near, far = (comparison.error(variant, x) for x in (unpadded, padded))
            evidence = (
                f"it matches the reference to {figure(near)} without padding, "
                f"and to {figure(far)} with it"
            )
            does = f"treats the {stack}'s padding in some other way"
            fix = "hide exactly the keys whose id is the pad id"
            yield Cause("padding-mask", does, evidence, fix, far, (stack,))


def unused(
    comparison: Comparison, variant: Variant, failed: Sequence[Probe], progress: Progress
) -> Iterator[Cause]:
    """The tensors of the failing parts that matter to the variant, and not at all to the port."""
    # To a port that reads rows as positions, a lone row is one key, which makes queries idle.
    port, probe = replace(comparison.port, row_by_row=False), comparison.probes.ordinary
    focus = tuple(place for probe in failed if not probe.whole for place in probe.focus)
    names = [name for name in probe.weights if name.startswith(focus or "")]
    names = sorted(names, key=lambda name: ".layers." in name and ".0." not in name)[:MOST_SCANNED]
    theirs, ours = port.output(probe), Altered(variant, probe).output()
    unread, random = [], np.random.default_rng(0)
    for count, name in enumerate(names):
        if count % 40 == 0:
            progress(f"Changing one tensor at a time ({count} of {len(names)})")
        noise = random.standard_normal(probe.weights[name].shape, dtype=np.float32)
        weights = port.constrain(probe.weights | {name: probe.weights[name] + noise})
        other = replace(probe, weights=weights)
        if np.array_equal(port.output(other), theirs, equal_nan=True) and (
            change(Altered(variant, other).output(), ours, probe.real) > 100 * TOLERANCE
        ):
            unread.append(name)
    if unread:
        yield Cause(
            "missing-bias" if all(name.endswith(".bias") for name in unread) else "unused-weight",
            f"never reads {first_few(unread, 6)}",
            "with other values in any one of them, its output is the same bit for bit",
            "load each into the model, and check that the forward pass uses it",
            comparison.usual.size_of_stale(unread),
            tuple(unread),
        )
