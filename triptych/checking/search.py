"""The search for the variant of the reference that reproduces a port.

It climbs the ladder. At the first probe that the variant does not match, it looks for the fewest
moves that make it match, and lets the other probes choose among those that do. A move that merely
comes closer is never kept.
"""

import math
from collections.abc import Iterator

import numpy as np

from shared.counts import count_parameters
from triptych.checking.knobs import Variant, changed, defaults, groups, scopes, without
from triptych.checking.lab import Lab
from triptych.checking.moves import all_moves, sites_of
from triptych.checking.probes import Probe
from triptych.checking.variant import Run
from triptych.terminal import Progress

BEAM = (1, 4, 3, 2)  # the variants that are extended by a first move, a second, and so on
MOST_TIES = 60
NUMBERS = ("token_scale", "divisor", "base", "eps", "logit_scale")  # these may take any value


class Search:
    def __init__(self, lab: Lab, progress: Progress) -> None:
        self.lab, self.config, self.progress = lab, lab.config, progress
        self.budget = min(9 + count_parameters(self.config).total / 3e5, 150)
        self._limit = 0.0
        self._moves: dict[tuple[str, ...], list[Variant]] = {}

    def whole(self, variant: Variant) -> list[Probe]:
        probes = self.lab.ladder.whole(variant, other_pad_ids=self.lab.port.follows_config)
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
        for patience in (0.1, 0.3):
            failed: list[Probe] = []
            seen = [variant]
            while self.lab.work < self.budget and (probe := self._next(variant, failed)):
                self.progress(f"Explaining the difference on {probe.label}")
                self._limit = min(self.lab.work + patience * self.budget, self.budget)
                better = self._repair(variant, probe, thorough=patience > 0.1)
                if better is None or better in seen:
                    failed.append(probe)
                else:
                    seen.append(variant := better)
        return self._simplified(variant)

    def _next(self, variant: Variant, failed: list[Probe]) -> Probe | None:
        """The first probe to explain. Two failures on one kind of sublayer stand for them all."""
        kinds = [_kind(probe) for probe in failed]
        for probe in self.probes(variant):
            if probe in failed or kinds.count(_kind(probe)) > 1:
                continue
            if not self.lab.confirms(variant, probe):
                return probe
        return None

    def _repair(self, variant: Variant, probe: Probe, thorough: bool) -> Variant | None:
        probes = self.probes(variant)
        keep = [p for p in probes[: probes.index(probe)] if self.lab.matches(variant, p)]
        keep = [p for p in keep if not p.whole]
        attempts = [(variant, probe.focus)]
        if thorough:  # the fault may lie in a part that seemed right, or in an earlier verdict
            attempts.insert(0, (variant, ("",)))
            attempts += [(without(variant, g), probe.focus) for g in groups(variant).values()]
        limit = self._limit
        for index, (start, focus) in enumerate(attempts):
            share = min(len(attempts) - index, 3)
            self._limit = self.lab.work + (limit - self.lab.work) / share
            for found in self._matching(start, probe, focus):
                found = [v for v in found if all(self.lab.matches(v, p) for p in keep)]
                if found:
                    return self._pruned(self._best(found, probes), [*keep, probe], probes)
        return None

    def _matching(
        self, start: Variant, probe: Probe, focus: tuple[str, ...]
    ) -> Iterator[list[Variant]]:
        """The variants that match the probe: one move away, then two, and so on."""
        ranked, tried = [start], {frozenset(start.items())}
        for depth, width in enumerate(BEAM):
            level = []
            for parent in ranked[:width]:
                for child in self._children(parent, probe, focus):
                    if self.lab.work > self._limit:
                        break
                    if (key := frozenset(child.items())) not in tried:
                        tried.add(key)
                        level.append((self.lab.fit(child, probe), child))
            near = 3 * self.lab.tolerance(probe) if probe.whole else self.lab.tolerance(probe)
            yield [v for fit, v in level if fit.error <= near and self._accepts(v, probe)]
            # One variant for each outcome, and only those that moved.
            before = {self.lab.fit(parent, probe).score for parent in ranked[:width]}
            distinct = {fit.score: child for fit, child in reversed(level)}
            ranked = [distinct[score] for score in sorted(set(distinct) - before)]
            if depth < 2:
                parents = [start, *ranked[:2]] if depth == 0 else ranked[:1]
                tuned = [v for parent in parents for v in self._tuned(parent, probe, focus)]
                if depth == 0:
                    first_tuned = tuned  # named values come first, so these wait for a level
                else:
                    yield first_tuned + tuned

    def _accepts(self, variant: Variant, probe: Probe) -> bool:
        return self.lab.matches(variant, probe) or self.lab.confirms(variant, probe)

    def _children(self, parent: Variant, probe: Probe, focus: tuple[str, ...]) -> Iterator[Variant]:
        read, own = self.lab.fit(parent, probe).read, defaults(self.config)
        undoing = [
            {(knob, site): own[knob, site] for site in scope}
            for (knob, _), group in groups(parent).items()
            for scope in scopes(site for _, site in group)
        ]
        for move in (*undoing, *self._moves_in(focus)):
            if not read.isdisjoint(move):
                yield changed(self.config, parent, move)

    def _moves_in(self, focus: tuple[str, ...]) -> list[Variant]:
        def in_focus(site: object) -> bool:
            return isinstance(site, str) and (
                site.startswith(focus) or any(place.startswith(f"{site}.") for place in focus)
            )

        if focus not in self._moves:
            sites = {site for _, site in defaults(self.config) if in_focus(site)}
            self._moves[focus] = [
                move
                for move in all_moves(self.config)
                if any(site in sites or value in sites for (_, site), value in move.items())
            ]
        return self._moves[focus]

    def _tuned(self, start: Variant, probe: Probe, focus: tuple[str, ...]) -> Iterator[Variant]:
        """Variants that match once a number is fitted."""
        read = self.lab.fit(start, probe).read
        for knob in NUMBERS:
            every = sites_of(self.config, knob)
            sites = [site for site in every if (knob, site) in read and site.startswith(focus)]
            if not sites or self.lab.work > self._limit:
                continue
            value = self._fitted(start, probe, knob, sites)
            for digits in range(1, 8):
                setting = {(knob, site): float(f"{value:.{digits}g}") for site in sites}
                if self.lab.matches(changed(self.config, start, setting), probe):
                    for scope in (*scopes(every), sites):
                        move = {(knob, site): setting[knob, sites[0]] for site in scope}
                        if self.lab.matches(found := changed(self.config, start, move), probe):
                            yield found
                    break

    def _fitted(self, start: Variant, probe: Probe, knob: str, sites: list[str]) -> float:
        """Gauss-Newton on the logarithm of one number."""

        def residual(log: float) -> np.ndarray:
            variant = {**start, **{(knob, site): math.exp(log) for site in sites}}
            return self.lab.residual(Run(self.config, variant, probe, np.float64)).ravel()

        log = math.log(start.get((knob, sites[0]), defaults(self.config)[knob, sites[0]]))
        for _ in range(8):
            here = residual(log)
            with np.errstate(all="ignore"):
                slope = (residual(log + 1e-4) - here) / 1e-4
                step = -(slope @ here) / (slope @ slope)
            if not abs(step) > 1e-7:
                break
            log += float(np.clip(step, -1.5, 1.5))
        return math.exp(log)

    def _best(self, variants: list[Variant], probes: list[Probe]) -> Variant:
        """Isolating probes narrow the field, since they cost little, and the rest decide."""
        variants = sorted(variants, key=_complexity)[:MOST_TIES]
        for chosen, kept in (([p for p in probes if not p.whole], 8), (probes, 1)):
            variants = sorted(variants, key=lambda v: self._rank(v, chosen))[:kept]  # noqa: B023
        return variants[0]

    def _rank(self, variant: Variant, probes: list[Probe]) -> tuple[float, ...]:
        misses = [self.lab.fit(variant, p) for p in probes if not self.lab.matches(variant, p)]
        score = sum(min(fit.score, 1) for fit in misses)
        return len(misses), round(score + 0.3 * _complexity(variant), 1), _complexity(variant)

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
        variant = self._pruned(variant, matched, probes)
        for (knob, value), group in groups(variant).items():
            if knob in ("source", "layer", "transposed", "skipped"):
                continue
            # Unless all is explained, a site that no matching probe has seen is not accused.
            if len(matched) < len(probes):
                seen = set().union(*(self.lab.fit(variant, probe).read for probe in matched))
                variant = without(variant, set(group) - seen)
                continue
            for scope in scopes(sites_of(self.config, knob)):
                move = {(knob, site): value for site in scope}
                other = changed(self.config, without(variant, group), move)
                if other == variant or all(self._accepts(other, probe) for probe in matched):
                    variant = other
                    break
        return variant


def _complexity(variant: Variant) -> int:
    return len(groups(variant))


def _kind(probe: Probe) -> str:
    return "whole" if probe.whole else probe.focus[0].rpartition(".")[2]
