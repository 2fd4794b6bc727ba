"""The search for the variant of the reference that reproduces a port.

It takes the probes in order. At the first that the variant does not match, it looks for the fewest
changes that make it match, and lets the other probes choose among those that do. A change that
merely comes closer is never kept.
"""

from collections.abc import Iterator, Sequence

from triptych.system.terminal import Progress
from triptych.verify.check.altered import Altered
from triptych.verify.check.comparison import Comparison, Fit
from triptych.verify.check.faults import all_changes, changed, defaults, groups, without
from triptych.verify.check.faults.embeddings import TOKEN_SCALE
from triptych.verify.check.faults.fault import RARE, Change, Fault, Key, Value, Variant, at
from triptych.verify.check.faults.tensors import ON_TENSORS, SKIPPED, SOURCE
from triptych.verify.check.faults.wiring import NORM_FIRST, RESIDUAL
from triptych.verify.check.fitting import fitted
from triptych.verify.check.probes import Probe, is_blank
from triptych.verify.check.sites import Site, is_gain, scopes
from triptych_specs.counts import count_parameters

BEAM = (1, 5, 3, 2)  # the variants that are extended by a first change, a second, and so on
MOST_TIES = 60  # each variant that matches is then run on every probe, which is the costly part
FINALISTS = 8  # of those, the ones that go on to the probes of the whole model
CLEAR_LEAD = 1.5  # powers of ten. Closer scores are noise from the faults not yet found
FAR_OFF = -1  # errors above a tenth are all equally wrong, or doing less would seem closer
MATCHED = -8  # the score of a match, a clear lead ahead of any near miss
BEATEN = 20  # a variant this far behind is run on no more probes
SAME_SCORE = 1e-6  # a change that moves a score by less did nothing but round
NEAR = 3  # tolerances. Float32's error can be this far off, so float64 decides

# Work is in `Comparison.work`'s rough seconds. A larger model needs more, but the user is waiting.
LEAST_WORK, MOST_WORK, PARAMETERS_PER_WORK = 12, 150, 3e5
# The share of the budget that one probe may take, so that a hopeless one cannot starve the rest.
QUICK, THOROUGH = 0.25, 0.4
MOST_QUICK_FAILURES = 2  # more suggest that an earlier verdict is wrong
MOST_SHARES = 2.5  # earlier attempts are likelier, so each gets at least 1/2.5 of what is left

# Fitting a number takes several float64 runs, so only the first few of the beam get it.
FITTED_DEPTHS, FITTED_PARENTS = 2, 3


class Search:
    def __init__(
        self, comparison: Comparison, progress: Progress, measured: Sequence[Change] = ()
    ) -> None:
        """`measured` are changes that experiments on this port suggest."""
        self.comparison, self.config, self.progress = comparison, comparison.config, progress
        self.changes = [*all_changes(self.config), *measured]
        parameters = count_parameters(self.config).total
        self.budget = min(LEAST_WORK + parameters / PARAMETERS_PER_WORK, MOST_WORK)
        self._limit = 0.0
        self._focused: dict[tuple[Probe, tuple[str, ...]], list[Change]] = {}

    def probes(self, variant: Variant) -> list[Probe]:
        return self.comparison.every_probe(variant)

    def decisive(self, variant: Variant) -> list[Probe]:
        """A variant that matches these needs no more search."""
        return self.comparison.whole(variant)

    def run(self, variant: Variant) -> Variant:
        """The simplest variant found that matches the most probes."""
        comparison, end = self.comparison, self.comparison.work + self.budget
        # A second pass digs deeper where the first gave up, with what the first has learnt.
        for patience in (QUICK, THOROUGH):
            failed: list[Probe] = []
            seen = [variant]
            while comparison.work < end and (probe := self._next(variant, failed)):
                self.progress(f"Explaining the difference on {probe.label}")
                self._limit = min(comparison.work + patience * self.budget, end)
                better = self._repair(variant, probe, thorough=patience == THOROUGH)
                if better is None or better in seen:
                    failed.append(probe)
                else:
                    seen.append(variant := better)
                if patience == QUICK and len(failed) == MOST_QUICK_FAILURES:
                    break
        return self.simplified(variant)

    def alternatives(self, start: Variant, probe: Probe) -> Iterator[Variant]:
        """The variants one change or one fitted number away, which might match the probe."""
        yield from self._children(start, probe, self._changes_for(probe, probe.focus))
        yield from fitted(self.comparison, start, probe, probe.focus)

    def simplified(self, variant: Variant) -> Variant:
        """Prune, and give each difference the widest natural set of sites that does as well."""
        probes = self.probes(variant)
        matched = [probe for probe in probes if self.comparison.confirms(variant, probe)]
        variant = self._pruned(_without_idle_pre_norms(variant), matched, probes)
        for (fault, value), group in groups(variant).items():
            if fault in ON_TENSORS or len(matched) < len(probes):
                continue
            for scope in scopes(fault.sites(self.config)):
                other = changed(self.config, without(variant, group), at(scope, {fault: value}))
                if other == variant or all(self._accepts(other, probe) for probe in matched):
                    variant = other
                    break
        # A site that no matching probe has seen is not accused.
        return without(variant, set(variant) - _seen(variant, matched))

    def _next(self, variant: Variant, failed: list[Probe]) -> Probe | None:
        """The first probe to explain, of those that do not build on one that failed."""
        for probe in self.probes(variant):
            if not _is_hopeless(probe, failed) and not self.comparison.confirms(variant, probe):
                return probe
        return None

    def _repair(self, variant: Variant, probe: Probe, thorough: bool) -> Variant | None:
        comparison, probes = self.comparison, self.probes(variant)
        keep = [p for p in probes[: probes.index(probe)] if probe.long or not p.whole]
        keep = [p for p in keep if comparison.matches(variant, p)]
        attempts = [(variant, probe.focus)]
        if thorough and not probe.whole:
            # The fault may lie in a part that seemed right, or in an earlier verdict.
            attempts.append((variant, ("",)))
            attempts += [(without(variant, g), probe.focus) for g in groups(variant).values()][::-1]
        limit = self._limit
        for index, (start, focus) in enumerate(attempts):
            share = min(len(attempts) - index, MOST_SHARES)
            self._limit = comparison.work + (limit - comparison.work) / share
            for found in self._matching(start, probe, focus, thorough):
                found = [v for v in found if all(comparison.matches(v, p) for p in keep)]
                if found:
                    return self._pruned(self._best(found, probes), [*keep, probe], probes)
        return None

    def _matching(
        self, start: Variant, probe: Probe, focus: tuple[str, ...], thorough: bool
    ) -> Iterator[list[Variant]]:
        """The variants that match the probe: one change away, then two, and so on."""
        comparison, changes = self.comparison, self._changes_for(probe, focus)
        ranked, tried = [start], {frozenset(start.items())}
        near = comparison.tolerance(probe) * NEAR
        for depth, width in enumerate(BEAM):
            level, parents = [], ranked[:width]
            for parent in parents:
                for child in self._children(parent, probe, changes):
                    if comparison.work > self._limit:
                        break
                    if (key := frozenset(child.items())) not in tried:
                        tried.add(key)
                        level.append((comparison.fit(child, probe), child))
                        if comparison.matches(child, probe) and all(
                            comparison.matches(child, other) for other in self.decisive(child)
                        ):
                            yield [child]
                yield [v for fit, v in level if fit.error <= near and self._accepts(v, probe)]
            ranked = _most_promising(level, [comparison.fit(parent, probe) for parent in parents])
            if depth == 0 and not thorough:
                altered = Altered(start, probe)
                changes = [c for c in changes if self._is_worth_pairing(start, c, altered)]
            # A fitted number could stand in for a named one, so those come first.
            if depth < FITTED_DEPTHS:
                starts = parents[:FITTED_PARENTS]
                yield [v for parent in starts for v in fitted(comparison, parent, probe, focus)]

    def _is_worth_pairing(self, start: Variant, change: Change, altered: Altered) -> bool:
        if self.comparison.work > self._limit:
            return False
        # Another change may bring its sites into play, or take away the norm that hides a scale.
        if not altered.shows(change) or all(fault is TOKEN_SCALE for fault, _ in change):
            return True
        here, there = (
            self.comparison.fit(x, altered.probe)
            for x in (start, changed(self.config, start, change))
        )
        return abs(there.score - here.score) > SAME_SCORE

    def _accepts(self, variant: Variant, probe: Probe) -> bool:
        return self.comparison.matches(variant, probe) or self.comparison.confirms(variant, probe)

    def _children(self, parent: Variant, probe: Probe, changes: list[Change]) -> Iterator[Variant]:
        altered, own = Altered(parent, probe), defaults(self.config)
        undoing = [  # a difference in some of its sites, or in all but those
            {key: own[key] for key in group if (key[1] in scope) == inside}
            for inside in (True, False)
            for group in groups(parent).values()
            for scope in scopes(site for _, site in group)
        ]
        for change in (*undoing, *changes):
            if altered.shows(change):
                yield changed(self.config, parent, change)

    def _changes_for(self, probe: Probe, focus: tuple[str, ...]) -> list[Change]:
        """The changes that touch the focus, less those that only exchange neutral tensors."""

        def in_focus(site: Site) -> bool:
            return site.startswith(focus) or any(place.startswith(f"{site}.") for place in focus)

        def shows(fault: Fault, site: Site, value: Value) -> bool:
            # Even a silent encoder's wiring lies between its embedding and cross-attention.
            is_wiring = fault is NORM_FIRST or (fault, value) == (RESIDUAL, "none")
            if is_wiring and site.stack == "encoder" and "encoder.embedding" in focus:
                return True
            if site not in sites and value not in sites:
                return False
            if fault is not SOURCE or site in active or value in active:
                return True
            if value is None:
                return probe.weights[site].ndim == 2
            return is_gain(site) != is_gain(value)

        if (probe, focus) not in self._focused:
            sites = {site for _, site in defaults(self.config) if in_focus(site)}
            active = {n for n, w in probe.weights.items() if not is_blank(w) and w.flat[0] != 1}
            changes = [c for c in self.changes if any(shows(*key, x) for key, x in c.items())]
            self._focused[probe, focus] = changes
        return self._focused[probe, focus]

    def _best(self, variants: list[Variant], probes: list[Probe]) -> Variant:
        """The one closest on the other probes. Isolating ones cost little, so they go first."""
        variants = sorted(variants, key=_cost)[:MOST_TIES]
        for whole in (False, True):
            totals = dict.fromkeys(range(len(variants)), 0.0)
            for probe in (probe for probe in probes if probe.whole == whole):
                if len(totals) > 1:
                    totals = {i: x + self._distance(variants[i], probe) for i, x in totals.items()}
                    lowest = min(totals.values())
                    totals = {i: x for i, x in totals.items() if x < lowest + BEATEN}
            lowest = min(totals.values())
            variants = [variants[i] for i, x in totals.items() if x < lowest + CLEAR_LEAD]
            variants = variants[:FINALISTS]
        return variants[0]

    def _distance(self, variant: Variant, probe: Probe) -> float:
        if self.comparison.matches(variant, probe):
            return MATCHED
        return min(self.comparison.fit(variant, probe).score, FAR_OFF)

    def _pruned(self, variant: Variant, needed: list[Probe], probes: list[Probe]) -> Variant:
        """Without the differences that some probe has seen and none calls for."""
        matched = [p for p in probes if p in needed or self.comparison.matches(variant, p)]
        seen = _seen(variant, matched)
        for group in groups(variant).values():
            rest = without(variant, group)
            if not seen.isdisjoint(group) and all(self._accepts(rest, p) for p in matched):
                variant = rest
        return variant


def _seen(variant: Variant, probes: list[Probe]) -> set[Key]:
    return {key for probe in probes for key in Altered(variant, probe).variant}


def _without_idle_pre_norms(variant: Variant) -> Variant:
    """A pre-norm that feeds only a skipped sublayer is a skipped norm."""
    pre_norms = groups(variant).get((NORM_FIRST, True), {})
    if any((SKIPPED, site) not in variant or (RESIDUAL, site) in variant for _, site in pre_norms):
        return variant
    return {
        **without(variant, pre_norms),
        **at((s + "_norm" for _, s in pre_norms), {SKIPPED: True}),
    }


def _most_promising(level: list[tuple[Fit, Variant]], parents: list[Fit]) -> list[Variant]:
    """The closest variant for each set of faults, lest one fault's values fill the beam."""
    best: dict[frozenset[Fault], Variant] = {}
    scores = {fit.score for fit in parents}
    for fit, variant in sorted(level, key=lambda x: (round(x[0].score, 3), _cost(x[1]))):
        if fit.score not in scores:
            scores.add(fit.score)
            best.setdefault(frozenset(fault for fault, _ in variant), variant)
    return sorted(best.values(), key=lambda found: any(fault.cost == RARE for fault, _ in found))


def _cost(variant: Variant) -> float:
    return sum(fault.cost for fault, _ in groups(variant))


def _is_hopeless(probe: Probe, failed: list[Probe]) -> bool:
    if probe.whole:
        return probe in failed or len(failed) > 1 or not all(other.whole for other in failed)
    place, places = probe.focus[0], [other.focus[0] for other in failed]
    if "." not in place:  # the probes of embeddings and norms each test something else
        return probe in failed or places.count(place) > 1
    kind = place.rpartition(".")[2]
    return place in places or sum(other.endswith(kind) for other in places) > 1
