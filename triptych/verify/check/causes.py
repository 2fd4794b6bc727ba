"""From the variant that reproduces a port to the causes that a person reads."""

from collections.abc import Sequence

from triptych.verify.check.altered import Altered
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.confirmation import Confirmation
from triptych.verify.check.differences import Difference, differences
from triptych.verify.check.faults import masks, tensors, without
from triptych.verify.check.faults.fault import Fault, Variant
from triptych.verify.check.probes import TOLERANCE, Probe
from triptych.verify.check.result import Cause, Guess
from triptych.verify.check.sites import Site, layers_of
from triptych.verify.check.spelling import figure, keywords, set_options
from triptych_specs.errors import first_few

ROUNDING = 1e-12  # of float64, in which sizes are measured
_ALWAYS_PLACED = (masks.PADDING, masks.FUTURE, masks.PAD_ID)


def witness(comparison: Comparison, matched: Sequence[Probe], rest: Variant) -> Probe:
    """The probe that shows best that `rest` is not enough."""

    def clarity(probe: Probe) -> float:
        return min(comparison.fit(rest, probe).error, 1e3) / comparison.tolerance(probe)

    ordinary = comparison.probes.ordinary
    return ordinary if ordinary in matched and clarity(ordinary) > 10 else max(matched, key=clarity)


def evidence(comparison: Comparison, variant: Variant, rest: Variant, probe: Probe) -> str:
    limit = figure(comparison.allowance(variant, probe))
    with_it, without_it = (figure(comparison.error(x, probe)) for x in (variant, rest))
    others = " and the other causes" if probe.whole and variant.items() & rest.items() else ""
    return (
        f"with this{others}, the reference matches {comparison.port.name} to {with_it} on "
        f"{probe.label} (tolerance {limit}); without it, the error is {without_it}"
    )


class Explanation:
    """One cause for each difference, with the probe that shows it best."""

    def __init__(self, comparison: Comparison, variant: Variant, matched: Sequence[Probe]) -> None:
        self.comparison, self.config, self.port = comparison, comparison.config, comparison.port
        self.variant, self.matched = variant, matched
        self.differences = differences(comparison, variant) if variant and matched else []
        self.read = Altered(variant, comparison.probes.ordinary).read

    def causes(self, confirmation: Confirmation | None) -> tuple[list[Cause], list[Guess]]:
        """Without `confirmation`, the variant reproduces the port, and nothing is a guess."""
        causes, guesses = [], []
        for difference in self.differences:
            cause = self._cause(difference)
            if doubt := confirmation and confirmation.doubt(
                without(self.variant, difference.values)
            ):
                seen = f"{cause.evidence}. But {doubt}"
                guesses.append(Guess(cause.id, cause.summary, seen, cause.where))
            else:
                causes.append(cause)
        return causes, guesses

    def _cause(self, difference: Difference) -> Cause:
        said = [fault.words(self.config, value) for fault, value in difference.named]
        fix = "; ".join(dict.fromkeys(words.fix for words in said))
        if difference.settings:
            spell = keywords if self.port.is_model else set_options
            fix = f"pass {spell(difference.settings)} if that is meant. Otherwise: {fix}"
        first = next(iter(difference.named.values()))
        where = [key[1] for key in first if key in self.read] or [site for _, site in first]
        if difference.fault is masks.PADDING:  # a stack without a pad id has nothing to mask
            where = [s for s in where if self.config.pad_id(s.key_stack) is not None] or where
        does = " and ".join(words.does for words in said)
        if not difference.settings or difference.fault in (*tensors.ON_TENSORS, masks.WINDOW):
            does += self._place(difference.fault, first, where)
        rest, size = (
            without(self.variant, difference.values),
            self.comparison.usual.size(difference.values),
        )
        probe = witness(self.comparison, self.matched, rest)
        is_harmless = said[0].cause == "padding-mask" and self._needs_early_padding(
            difference, size
        )
        if is_harmless:
            does, size = f"{does}, which matters only if padding comes before a real token", 0.0
        elif (
            probe.length > self.comparison.usual.probe.length
            and size is not None
            and size < TOLERANCE
        ):
            size = self.comparison.error(rest, probe)
        by_design = all(
            fault.deliberate(value) and fault.field not in self.port.meant
            for fault, value in difference.named
        )
        deliberate = self.port.is_model and not difference.settings and (by_design or is_harmless)
        seen = evidence(self.comparison, self.variant, rest, probe)
        places = tuple(map(str, where))
        settings, faults = difference.settings, tuple(difference.named)
        return Cause(said[0].cause, does, seen, fix, size, places, settings, deliberate, faults)

    def _needs_early_padding(self, difference: Difference, size: float | None) -> bool:
        """Whether a difference in a padding mask leaves right-padded rows as they are."""
        if size is None or size > ROUNDING or any(k is masks.PAD_ID for k, _ in difference.values):
            return False
        stacks = {site.key_stack for _, site in difference.values}
        padded = [stack for stack in stacks if self.config.pad_id(stack) is not None]
        return bool(padded) and all(self.comparison.usual.probe.padding(x).any() for x in padded)

    def _place(self, fault: Fault, values: Variant, where: list[Site]) -> str:
        if fault in tensors.REPLACING and None not in values.values():
            return f": {self._replacements(values)}"
        every = [site for site in fault.sites(self.config) if (fault, site) in self.read]
        if fault not in (*tensors.ON_TENSORS, *_ALWAYS_PLACED) and set(where) >= set(every):
            return ""
        names = []
        for site in where:
            alike = {s for s in every if (s.stack, s.role) == (site.stack, site.role)}
            in_every_layer = site.layer is not None and len(alike) > 1 and alike <= set(where)
            names.append(f"{site.stack}.layers.*.{site.role}" if in_every_layer else site)
        listed = first_few(dict.fromkeys(names), 6)
        return f": {listed}" if fault in tensors.ON_TENSORS else f", in {listed}"

    def _replacements(self, values: Variant) -> str:
        """Which tensor stands in for which, by whole modules and across layers where that holds."""
        pairs: dict[str, str] = {site: other for (_, site), other in values.items()}
        for name, other in list(pairs.items()):
            module, other_module = name.removesuffix(".weight"), other.removesuffix(".weight")
            if pairs.get(f"{module}.bias") == f"{other_module}.bias":
                del pairs[name], pairs[f"{module}.bias"]
                pairs[module] = other_module
        phrases: dict[frozenset[str], str] = {}
        for name, other in pairs.items():
            site, verb = Site(name), "with" if pairs.get(other) == name else "in place of"
            here = f"{site.stack}.layers.{site.layer}."
            layers = [f"{layer}." for layer in layers_of(self.config, site.stack)]
            elsewhere = {name.replace(here, at): other.replace(here, at) for at in layers}
            if len(elsewhere) > 1 and elsewhere.items() <= pairs.items():
                name, other = (x.replace(here, f"{site.stack}.layers.*.") for x in (name, other))
            phrases.setdefault(frozenset((name, other)), f"{other} {verb} {name}")
        return first_few(phrases.values(), 4)
