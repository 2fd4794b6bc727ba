"""Runs the port and the variants on probes, and measures how far apart they are."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from triptych.models.running.batches import Padding, random_batch
from triptych.verify.agreement import errors_of, relative_error
from triptych.verify.check.altered import Altered
from triptych.verify.check.faults.fault import Variant
from triptych.verify.check.faults.place import Impossible
from triptych.verify.check.isolation import ProbeSet
from triptych.verify.check.port import Port
from triptych.verify.check.probes import VOCABULARY_ROWS, Output, Probe, repeated
from triptych_specs.config import Stack
from triptych_specs.errors import InputError

Rows = Float[np.ndarray, "positions columns"]

USUAL_ROWS, USUAL_LENGTH = 4, 8
MOST_UNDECIDED = 0.25
FAR = 100  # tolerances: more than rounding ever accounts for


class Softmax(NamedTuple):
    """What a port did to its logits."""

    log: bool
    axis: int


class Fit(NamedTuple):
    """A quick measure, in float32, to steer the search. `Comparison.confirms` has the last word."""

    error: float
    score: float  # the mean log error per position: it rewards matching some positions exactly


class _Target(NamedTuple):
    """The port's output where it is defined and finite. NaN is judged elsewhere."""

    rows: Rows
    positions: Padding
    columns: Bool[np.ndarray, " width"]


class Comparison:
    def __init__(
        self, port: Port, probes: ProbeSet, softmax: Softmax | None = None, noise: float = 0.0
    ) -> None:
        self.port, self.probes, self.config = port, probes, probes.config
        self.softmax, self.noise = softmax, noise
        self.work = 0.0  # roughly in seconds, but counted, so that a check is repeatable
        self.refusals: dict[Probe, InputError] = {}
        self._outputs: dict[Probe, Output | None] = {}
        self._targets: dict[Probe, _Target] = {}
        self._fits: dict[tuple[Probe, frozenset[object]], Fit] = {}
        self._errors: dict[tuple[Probe, frozenset[object]], float] = {}

    @cached_property
    def usual(self) -> "UsualBatch":
        return UsualBatch(self.probes)

    def whole(self, variant: Variant) -> list[Probe]:
        """The usable probes of the whole model."""
        probes = self.probes.whole(variant, other_pad_ids=not self.port.is_model)
        probes += [self.probes.faint_gains] if self.noise else []
        return list(filter(self.usable, probes))

    def every_probe(self, variant: Variant) -> list[Probe]:
        return [*filter(self.usable, self.probes.isolating(variant)), *self.whole(variant)]

    def explains(self, variant: Variant) -> bool:
        probes = self.whole(variant)
        return bool(probes) and all(self.confirms(variant, probe) for probe in probes)

    def output(self, probe: Probe) -> Output | None:
        """The port's output, or None if it refuses an optional probe."""
        if probe not in self._outputs:
            try:
                self._outputs[probe] = self.port.output(probe)
            except InputError as error:
                if probe.whole and not probe.optional:
                    raise
                self._outputs[probe], self.refusals[probe] = None, error
        return self._outputs[probe]

    def usable(self, probe: Probe) -> bool:
        """Whether the port's answer can be compared, with precision to spare."""
        if self.noise and probe.tolerance > self.probes.ordinary.tolerance and not probe.long:
            return False
        return self.output(probe) is not None and self._target(probe).rows.size > 0

    def tolerance(self, probe: Probe) -> float:
        tolerance = max(probe.tolerance, self.noise)
        if self.softmax:  # rounding is relative to the log-probabilities, not to faint logits
            tolerance += 2e-6 / np.abs(self._target(probe).rows).max(initial=1e-3)
        return float(tolerance)

    def residual(self, altered: Altered) -> Rows:
        """The variant's output less the port's, over the largest value of the former."""
        ours, theirs = self._paired(altered, self._target(altered.probe))
        with np.errstate(all="ignore"):
            return (ours - theirs) / np.abs(ours).max(initial=1e-30)

    def fit(self, variant: Variant, probe: Probe) -> Fit:
        """Variants that differ only in what the probe cannot show share a result."""
        if fit := self._fits.get(key := (probe, frozenset(variant.items()))):
            return fit
        altered = Altered(variant, probe)
        if (shown := (probe, frozenset(altered.variant.items()))) not in self._fits:
            errors, fit = np.abs(self.residual(altered)).max(axis=1), Fit(math.inf, math.inf)
            if errors.size and np.isfinite(errors).all():
                score = np.log10(np.maximum(errors, self.tolerance(probe) / 4)).mean()
                fit = Fit(float(errors.max()), float(score))
            self._fits[shown] = fit
        return self._fits.setdefault(key, self._fits[shown])

    def matches(self, variant: Variant, probe: Probe) -> bool:
        return self.fit(variant, probe).error <= self.tolerance(probe)

    def error(self, variant: Variant, probe: Probe) -> float:
        """The error against the variant in float64, over every column."""
        altered = Altered(variant, probe, np.float64)
        if (key := (probe, frozenset(altered.variant.items()))) not in self._errors:
            exact, theirs = self._paired(altered, self._target(probe, all_columns=True))
            self._errors[key] = relative_error(theirs, exact) if exact.size else math.inf
        return self._errors[key]

    def errors(self, variant: Variant, probe: Probe) -> Float[np.ndarray, " positions"]:
        exact, theirs = self._paired(Altered(variant, probe, np.float64), self._target(probe))
        return errors_of(theirs, exact).max(axis=1)

    def allowance(self, variant: Variant, probe: Probe) -> float:
        """The tolerance, or more where the variant amplifies float32's own rounding."""
        tolerance, target = self.tolerance(probe), self._target(probe)
        if probe.long:
            return tolerance
        rough, exact = (
            self._paired(Altered(variant, probe, dtype), target)[0]
            for dtype in (np.float32, np.float64)
        )
        return min(max(tolerance, 8 * relative_error(rough, exact)), FAR * tolerance)

    def confirms(self, variant: Variant, probe: Probe) -> bool:
        """`matches`, measured with care where that can make a difference, and for any verdict."""
        tolerance = self.tolerance(probe)
        if variant or not probe.whole:
            error = self.fit(variant, probe).error
            if error > FAR * tolerance or (error <= tolerance and not probe.whole):
                return error <= tolerance
        error = self.error(variant, probe)
        is_near = error <= FAR * tolerance
        return error <= tolerance or (is_near and error <= self.allowance(variant, probe))

    def _paired(self, altered: Altered, target: _Target) -> tuple[Rows, Rows]:
        """The variant's rows and the port's. Where rounding picks an expert, the port is right."""
        self.work += altered.probe.work
        try:
            output = repeated(altered.output(), (*target.positions.shape, len(target.columns)))
        except Impossible:
            return np.full_like(target.rows, np.inf), target.rows
        ours = self._rows(output[..., target.columns], target.positions)
        undecided = altered.undecided[target.positions, None]
        # Near ties are rare. A router that ties everywhere must not excuse everything.
        undecided &= undecided.sum() <= len(undecided) * MOST_UNDECIDED
        return np.where(undecided, target.rows, ours), target.rows

    def _target(self, probe: Probe, all_columns: bool = False) -> _Target:
        if probe in self._targets and not all_columns:
            return self._targets[probe]
        output = self.output(probe)
        assert output is not None
        if probe.config.predicts_tokens and not all_columns:
            output = output[..., :VOCABULARY_ROWS]
        if self.softmax and not self.softmax.log:
            with np.errstate(all="ignore"):
                output = np.log(np.where(output > 1e-36, output, 0).astype(np.float64))
        finite = np.isfinite(output)
        columns = finite[probe.defined].any(axis=0)  # a banned token's is -inf throughout
        positions = probe.defined & finite[..., columns].all(axis=2) & columns.any()
        target = _Target(self._rows(output[..., columns], positions), positions, columns)
        return target if all_columns else self._targets.setdefault(probe, target)

    def _rows(self, logits: Output, positions: Padding) -> Rows:
        if self.softmax:  # which forgets a constant along its axis
            kept, axis = np.broadcast_to(positions[..., None], logits.shape), self.softmax.axis
            with np.errstate(all="ignore"):
                total = np.where(kept, logits, 0).sum(axis, keepdims=True)
                logits = logits - total / kept.sum(axis, keepdims=True)
        return logits[positions]


class UsualBatch:
    """The short, right-padded rows on which causes are sized, here and in docs/traps.md."""

    def __init__(self, probes: ProbeSet) -> None:
        config, length = probes.config, min(USUAL_LENGTH, probes.config.max_len)
        arguments = random_batch(config, USUAL_ROWS, length, length).arguments
        sides: dict[Stack, str] = {"encoder": "src", "decoder": "tgt"}
        ids = {stack: arguments[sides[stack]] for stack in config.stacks}
        self.probe = Probe("right-padded rows", config, probes.weights, ids)
        self.output = Altered({}, self.probe, np.float64).output()

    def error_of(self, output: Output) -> float:
        return relative_error(output[self.probe.real], self.output[self.probe.real])

    def size(self, difference: Variant) -> float | None:
        try:
            return self.error_of(Altered(difference, self.probe, np.float64).output())
        except Impossible:
            return None

    def size_of_stale(self, names: Iterable[str]) -> float:
        """Tensors that were never loaded hold some other random start."""
        random, weights = np.random.default_rng(0), self.probe.weights
        stale = {n: random.permutation(weights[n].ravel()).reshape(weights[n].shape) for n in names}
        return self.error_of(Altered({}, replace(self.probe, weights=weights | stale)).output())
