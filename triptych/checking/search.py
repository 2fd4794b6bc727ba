"""The search for the variant of the reference that reproduces a port.

It climbs the ladder. At the first probe that the variant does not match, it looks for the fewest
moves that make it match, and lets the other probes choose among those that do. A move that merely
comes closer is never kept.
"""

from collections.abc import Iterator
from typing import Any

from triptych.checking.fitting import tuned
from triptych.checking.knobs import (
    TENSOR_KNOBS,
    Variant,
    changed,
    coordinates,
    defaults,
    groups,
    is_gain,
    scopes,
    without,
)
from triptych.checking.lab import Fit, Lab
from triptych.checking.moves import all_moves, sites_of
from triptych.checking.probes import Probe, is_blank
from triptych.output.terminal import Progress
from triptych_specs.counts import count_parameters

BEAM = (1, 5, 3, 2)  # the variants that are extended by a first move, a second, and so on
MOST_TIES = 60  # each variant that matches is then run on every probe, which is the costly part
FINALISTS = 8  # of those, the ones that go on to the probes of the whole model
CLEAR_LEAD = 1.5  # powers of ten. Closer scores are noise from the faults not yet found
FAR_OFF = -1  # errors above a tenth are all equally wrong, or doing less would seem closer
MATCHED = -8  # the score of a match, a clear lead ahead of any near miss
BEATEN = 20  # a variant this far behind is run on no more probes
SAME_SCORE = 1e-6  # a move that changes a score by less did nothing but round
NEAR = 3  # tolerances. A whole model's float32 error can be this far off, so float64 decides
COMMON_COST = 0.4  # of a mistake's, so that two common choices are likelier than one, three not

# Work is in `Lab.work`'s rough seconds. A larger model needs more, but the user is waiting.
LEAST_WORK, MOST_WORK, PARAMETERS_PER_WORK = 8, 150, 3e5
# The share of the budget that one probe may take, so that a hopeless one cannot starve the rest.
QUICK, THOROUGH = 0.25, 0.4
MOST_QUICK_FAILURES = 2  # more suggest that an earlier verdict is wrong
MOST_SHARES = 2.5  # earlier attempts are likelier, so each gets at least 1/2.5 of what is left

# Fitting a number, which takes several float64 runs for each variant.
FITTED_DEPTHS, FITTED_PARENTS = 2, 3  # so only the first few of the beam get it

_RARE = ("logit_scale", "output")  # without a last norm, it mimics the embedding's scale
COMMON = ("norm_first", "final_norm", "empty")


class Search:
    def __init__(self, lab: Lab, progress: Progress) -> None:
        self.lab, self.config, self.progress = lab, lab.config, progress
        parameters = count_parameters(self.config).total
        self.budget = min(LEAST_WORK + parameters / PARAMETERS_PER_WORK, MOST_WORK)
        self._limit = 0.0
        self._moves: dict[tuple[Probe, tuple[str, ...]], list[Variant]] = {}

    def whole(self, variant: Variant) -> list[Probe]:
        probes = self.lab.ladder.whole(variant, other_pad_ids=self.lab.port.follows_config)
        probes += [self.lab.ladder.faint_gains()] if self.lab.noise else []
        return [probe for probe in probes if self.lab.usable(probe)]

    def probes(self, variant: Variant) -> list[Probe]:
        rungs = [probe for probe in self.lab.ladder.rungs(variant) if self.lab.usable(probe)]
        return rungs + self.whole(variant)

    def explains(self, variant: Variant) -> bool:
        probes = self.whole(variant)
        return bool(probes) and all(self.lab.confirms(variant, probe) for probe in probes)

    def run(self, variant: Variant) -> Variant:
        """The simplest variant found that matches the most probes."""
        self.progress("Running the port with one part switched on at a time")
        # A second pass digs deeper where the first gave up, with what the first has learnt.
        for patience in (QUICK, THOROUGH):
            failed: list[Probe] = []
            seen = [variant]
            while self.lab.work < self.budget and (probe := self._next(variant, failed)):
                self.progress(f"Explaining the difference on {probe.label}")
                self._limit = min(self.lab.work + patience * self.budget, self.budget)
                better = self._repair(variant, probe, thorough=patience == THOROUGH)
                if better is None or better in seen:
                    failed.append(probe)
                else:
                    seen.append(variant := better)
                if patience == QUICK and len(failed) == MOST_QUICK_FAILURES:
                    break
        return self._simplified(variant)

    def _next(self, variant: Variant, failed: list[Probe]) -> Probe | None:
        """The first probe to explain, of those that do not build on one that failed."""
        for probe in self.probes(variant):
            if not _is_hopeless(probe, failed) and not self.lab.confirms(variant, probe):
                return probe
        return None

    def _repair(self, variant: Variant, probe: Probe, thorough: bool) -> Variant | None:
        probes = self.probes(variant)
        keep = [p for p in probes[: probes.index(probe)] if self.lab.matches(variant, p)]
        keep = [p for p in keep if not p.whole]
        attempts = [(variant, probe.focus)]
        if thorough and not probe.whole:
            # The fault may lie in a part that seemed right, or in an earlier verdict.
            attempts.append((variant, ("",)))
            attempts += [(without(variant, g), probe.focus) for g in groups(variant).values()][::-1]
        limit = self._limit
        for index, (start, focus) in enumerate(attempts):
            share = min(len(attempts) - index, MOST_SHARES)
            self._limit = self.lab.work + (limit - self.lab.work) / share
            for found in self._matching(start, probe, focus, thorough):
                found = [v for v in found if all(self.lab.matches(v, p) for p in keep)]
                if found:
                    return self._pruned(self._best(found, probes), [*keep, probe], probes)
        return None

    def _matching(
        self, start: Variant, probe: Probe, focus: tuple[str, ...], thorough: bool
    ) -> Iterator[list[Variant]]:
        """The variants that match the probe: one move away, then two, and so on."""
        lab, moves = self.lab, self._moves_for(probe, focus)
        ranked, tried = [start], {frozenset(start.items())}
        near = lab.tolerance(probe) * (NEAR if probe.whole else 1)
        for depth, width in enumerate(BEAM):
            level, parents = [], ranked[:width]
            for parent in parents:
                for child in self._children(parent, probe, moves):
                    if lab.work > self._limit:
                        break
                    if (key := frozenset(child.items())) not in tried:
                        tried.add(key)
                        level.append((lab.fit(child, probe), child))
                        if lab.matches(child, probe) and self._ends_search(child):
                            yield [child]
                yield [v for fit, v in level if fit.error <= near and self._accepts(v, probe)]
            ranked = _most_promising(level, [lab.fit(parent, probe) for parent in parents])
            if depth == 0 and not thorough:
                moves = [m for m in moves if self._is_worth_pairing(start, m, probe)]
            # A fitted number could stand in for a named one, so those come first.
            if depth < FITTED_DEPTHS:
                yield [v for p in parents[:FITTED_PARENTS] for v in tuned(lab, p, probe, focus)]

    def _is_worth_pairing(self, start: Variant, move: Variant, probe: Probe) -> bool:
        here = self.lab.fit(start, probe)
        if _is_far_fetched(move) or self.lab.work > self._limit:
            return False
        # Another move may bring its sites into play, or take away the norm that hides a scale.
        if here.read.isdisjoint(move) or any(knob == "token_scale" for knob, _ in move):
            return True
        there = self.lab.fit(changed(self.config, start, move), probe)
        return abs(there.score - here.score) > SAME_SCORE

    def _ends_search(self, variant: Variant) -> bool:
        return all(self.lab.matches(variant, probe) for probe in self.whole(variant))

    def _accepts(self, variant: Variant, probe: Probe) -> bool:
        return self.lab.matches(variant, probe) or self.lab.confirms(variant, probe)

    def _children(self, parent: Variant, probe: Probe, moves: list[Variant]) -> Iterator[Variant]:
        read, own = self.lab.fit(parent, probe).read, defaults(self.config)
        undoing = [  # a difference in some of its sites, or in all but those
            {key: own[key] for key in group if (key[1] in scope) == inside}
            for inside in (True, False)
            for group in groups(parent).values()
            for scope in scopes(site for _, site in group)
        ]
        for move in (*undoing, *moves):
            if not read.isdisjoint(move):
                yield changed(self.config, parent, move)

    def _moves_for(self, probe: Probe, focus: tuple[str, ...]) -> list[Variant]:
        """The moves that touch the focus, less those that only exchange neutral tensors."""

        def in_focus(site: str) -> bool:
            return site.startswith(focus) or any(place.startswith(f"{site}.") for place in focus)

        def shows(knob: str, site: str, value: Any) -> bool:
            # Even a silent encoder's wiring lies between its embedding and cross-attention.
            is_wiring = knob == "norm_first" or (knob, value) == ("residual", "none")
            if is_wiring and site.startswith("encoder") and "encoder.embedding" in focus:
                return True
            if site not in sites and value not in sites:
                return False
            if knob != "source" or site in active or value in active:
                return True
            return (
                probe.weights[site].ndim == 2 if value is None else is_gain(site) != is_gain(value)
            )

        if (probe, focus) not in self._moves:
            sites = {site for _, site in defaults(self.config) if in_focus(site)}
            active = {n for n, w in probe.weights.items() if not is_blank(w) and w.flat[0] != 1}
            moves = all_moves(self.config)
            moves = [move for move in moves if any(shows(*key, x) for key, x in move.items())]
            if probe.config != self.config:  # it has other pad ids
                moves.sort(key=lambda move: all(knob != "pad_id" for knob, _ in move))
            self._moves[probe, focus] = moves
        return self._moves[probe, focus]

    def _best(self, variants: list[Variant], probes: list[Probe]) -> Variant:
        """The one closest on the other probes. Isolating ones cost little, so they go first."""
        variants = sorted(variants, key=_complexity)[:MOST_TIES]
        if cut := next((v for v in variants if ("residual", "none") in groups(v)), None):
            probes = list(dict.fromkeys(self.probes(cut) + probes))  # its ladder sees past the cut
        for whole in (False, True):
            totals = dict.fromkeys(range(len(variants)), 0.0)
            for probe in (probe for probe in probes if probe.whole == whole):
                totals = {i: x + self._distance(variants[i], probe) for i, x in totals.items()}
                lowest = min(totals.values())
                totals = {i: x for i, x in totals.items() if x < lowest + BEATEN}
            lowest = min(totals.values())
            variants = [variants[i] for i, x in totals.items() if x < lowest + CLEAR_LEAD]
            variants = variants[:FINALISTS]
        return variants[0]

    def _distance(self, variant: Variant, probe: Probe) -> float:
        if self.lab.matches(variant, probe):
            return MATCHED
        return min(self.lab.fit(variant, probe).score, FAR_OFF)

    def _pruned(self, variant: Variant, needed: list[Probe], probes: list[Probe]) -> Variant:
        """Without the differences that no probe calls for."""
        matched = {*needed, *(p for p in probes if self.lab.matches(variant, p))}
        for group in groups(variant).values():
            if all(self._accepts(without(variant, group), p) for p in probes if p in matched):
                variant = without(variant, group)
        return variant

    def _simplified(self, variant: Variant) -> Variant:
        """Prune, and give each difference the widest natural set of sites that does as well."""
        probes = self.probes(variant)
        matched = [probe for probe in probes if self.lab.confirms(variant, probe)]
        variant = self._pruned(_without_idle_pre_norms(variant), matched, probes)
        for (knob, value), group in groups(variant).items():
            if knob in TENSOR_KNOBS or len(matched) < len(probes):
                continue
            for scope in scopes(sites_of(self.config, knob)):
                move = {(knob, site): value for site in scope}
                other = changed(self.config, without(variant, group), move)
                if other == variant or all(self._accepts(other, probe) for probe in matched):
                    variant = other
                    break
        # A site that no matching probe has seen is not accused.
        seen = set().union(*(self.lab.fit(variant, probe).read for probe in matched))
        return without(variant, set(variant) - seen)


def _without_idle_pre_norms(variant: Variant) -> Variant:
    """A pre-norm that feeds only a skipped sublayer is a skipped norm."""
    pre_norms = groups(variant).get(("norm_first", True), {})
    if any(
        ("skipped", site) not in variant or ("residual", site) in variant for _, site in pre_norms
    ):
        return variant
    return {**without(variant, pre_norms), **{("skipped", f"{s}_norm"): True for _, s in pre_norms}}


def _most_promising(level: list[tuple[Fit, Variant]], parents: list[Fit]) -> list[Variant]:
    """The closest variant for each set of knobs, so that one knob's values cannot fill the beam."""
    best: dict[frozenset[str], Variant] = {}
    scores = {fit.score for fit in parents}
    for fit, variant in sorted(level, key=lambda x: (round(x[0].score, 3), _complexity(x[1]))):
        if fit.score not in scores and _RARE not in variant:
            scores.add(fit.score)
            best.setdefault(frozenset(knob for knob, _ in variant), variant)
    return list(best.values())


def _complexity(variant: Variant) -> float:
    costs = (COMMON_COST if knob in COMMON else 1 for knob, _ in groups(variant))
    return sum(costs) + (_RARE in variant)


def _is_hopeless(probe: Probe, failed: list[Probe]) -> bool:
    if probe.whole:
        return probe in failed or len(failed) > 1 or not all(other.whole for other in failed)
    place, places = probe.focus[0], [other.focus[0] for other in failed]
    if place.startswith("encoder") and any("cross" in other for other in places):
        return True  # the encoder is seen through cross-attention
    if "." not in place:  # the probes of embeddings and norms each test something else
        return probe in failed or places.count(place) > 1
    kind = place.rpartition(".")[2]
    return place in places or sum(other.endswith(kind) for other in places) > 1


def _is_far_fetched(move: Variant) -> bool:
    """Whether a move takes a tensor from another layer."""
    return any(
        knob == "source" and value and coordinates(site)[:2] != coordinates(value)[:2]
        for (knob, site), value in move.items()
    )
