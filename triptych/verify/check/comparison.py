"""Runs the port and the variants on probes, and measures how far apart they are."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from triptych.verify.check.faults.fault import Fault, Key, Variant
from triptych.verify.check.forward import Impossible, Run
from triptych.verify.check.isolation import ProbeSet
from triptych.verify.check.port import Port
from triptych.verify.check.probes import VOCABULARY_ROWS, Probe, repeated
from triptych_specs.errors import InputError

Output = Float[np.ndarray, "batch len width"]
Rows = Float[np.ndarray, "positions columns"]
Where = Bool[np.ndarray, "batch len"]


class Softmax(NamedTuple):
    """What a port did to its logits."""

    log: bool
    axis: int


@dataclass(frozen=True)
class Fit:
    error: float  # as `triptych.verify.agreement` defines it
    score: float  # the mean log error per position: it rewards matching some positions exactly
    read: frozenset[Key] = frozenset()

    @cached_property
    def faults(self) -> set[Fault]:
        return {fault for fault, _ in self.read}


class Comparison:
    def __init__(
        self, port: Port, probes: ProbeSet, softmax: Softmax | None = None, noise: float = 0.0
    ) -> None:
        self.port, self.probes, self.config = port, probes, probes.config
        self.softmax, self.noise = softmax, noise
        self.work = 0.0  # roughly in seconds, but counted, so that a check is repeatable
        self.refusals: dict[Probe, InputError] = {}
        self._outputs: dict[Probe, Output | None] = {}
        self._targets: dict[Probe, tuple[Rows, Where]] = {}
        self._fits: dict[Probe, dict[frozenset[Key], dict[frozenset[object], Fit]]] = {}
        self._closest: dict[tuple[Probe, frozenset[object]], tuple[float, float]] = {}

    def whole(self, variant: Variant) -> list[Probe]:
        """The usable probes of the whole model."""
        probes = self.probes.whole(variant, other_pad_ids=not self.port.is_model)
        probes += [self.probes.faint_gains()] if self.noise else []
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

    def is_finite(self, probe: Probe) -> bool:
        """Whether the port, if it takes the probe, gives numbers at every real position."""
        output = self.output(probe)
        return output is None or bool(np.isfinite(output[probe.real]).all())

    def usable(self, probe: Probe) -> bool:
        """Whether the port's answer can be compared, with precision to spare."""
        if self.noise and probe.tolerance > self.probes.ordinary.tolerance and not probe.long:
            return False
        return self.output(probe) is not None and self._target(probe)[0].size > 0

    def tolerance(self, probe: Probe) -> float:
        tolerance = max(probe.tolerance, self.noise)
        if self.softmax:  # rounding is relative to the log-probabilities, not to faint logits
            tolerance += 2e-6 / max(np.abs(self._target(probe)[0]).max(), 1e-3)
        return float(tolerance)

    def residual(self, run: Run, all_columns: bool = False) -> Rows:
        """The variant's output less the port's, relative to the largest value of the former."""
        target, where = self._target(run.probe, all_columns)
        try:
            rows = self._rows(repeated(run.output(), (*where.shape, target.shape[1])), where)
        except Impossible:
            return np.full_like(target, np.inf)
        finally:
            self.work += len(run.read) * (4e-6 + self.config.d_model * 2e-8)
            self.work += run.multiplications * 6e-11
        with np.errstate(all="ignore"):
            difference = np.where(run.undecided[where][:, None], 0, rows - target)
            return difference / max(np.abs(rows).max(), 1e-30)

    def fit(self, variant: Variant, probe: Probe) -> Fit:
        """Variants that differ only in faults which a run never read share its result."""
        known = self._fits.setdefault(probe, {})
        for read in list(known)[:4]:
            if found := known[read].get(_restricted(variant, read)):
                return found
        run = Run(variant, probe)
        errors = np.abs(self.residual(run)).max(axis=1)
        read = frozenset(run.read)
        fit = Fit(math.inf, math.inf, read)
        if np.isfinite(errors).all():
            score = np.log10(np.maximum(errors, self.tolerance(probe) / 4)).mean()
            fit = Fit(float(errors.max()), float(score), read)
        known.setdefault(read, {})[_restricted(variant, read)] = fit
        return fit

    def matches(self, variant: Variant, probe: Probe) -> bool:
        return self.fit(variant, probe).error <= self.tolerance(probe)

    def error(self, variant: Variant, probe: Probe) -> float:
        """The error against the variant in float64, over every column."""
        return self.fit(variant, probe).error if probe.long else self._in_float64(variant, probe)[0]

    def allowance(self, variant: Variant, probe: Probe) -> float:
        """The tolerance, or more where the variant amplifies float32's own rounding."""
        return max(self.tolerance(probe), 8 * self._in_float64(variant, probe)[1])

    def confirms(self, variant: Variant, probe: Probe) -> bool:
        """`matches`, measured with care where that can make a difference."""
        error, tolerance = self.fit(variant, probe).error, self.tolerance(probe)
        if probe.long or error > 100 * tolerance or (error <= tolerance and not probe.whole):
            return error <= tolerance
        return self.error(variant, probe) <= self.allowance(variant, probe)

    def _in_float64(self, variant: Variant, probe: Probe) -> tuple[float, float]:
        """The error, and the part that float32 explains."""
        key = (probe, _restricted(variant, self.fit(variant, probe).read))
        if key not in self._closest:
            exact = self.residual(Run(variant, probe, np.float64), all_columns=True)
            error, rounding = float(np.nan_to_num(np.abs(exact), nan=np.inf).max()), 0.0
            if self.tolerance(probe) < error < 100 * self.tolerance(probe):
                rounded = self.residual(Run(variant, probe), all_columns=True)
                rounding = float(np.abs(rounded - exact).max())
            self._closest[key] = error, rounding
        return self._closest[key]

    def _target(self, probe: Probe, all_columns: bool = False) -> tuple[Rows, Where]:
        """The port's logits where they are defined and finite. NaN is judged elsewhere."""
        if probe in self._targets and not all_columns:
            return self._targets[probe]
        output = self.output(probe)
        assert output is not None
        if self.config.has_decoder and not all_columns:
            output = output[..., :VOCABULARY_ROWS]
        if self.softmax and not self.softmax.log:
            with np.errstate(all="ignore"):
                output = np.log(np.where(output > 1e-36, output, 0).astype(np.float64))
        where = probe.defined & np.isfinite(output).all(axis=2)
        target = self._rows(output, where), where
        return target if all_columns else self._targets.setdefault(probe, target)

    def _rows(self, logits: Output, where: Where) -> Rows:
        if self.softmax:  # which forgets a constant along its axis
            kept, axis = np.broadcast_to(where[..., None], logits.shape), self.softmax.axis
            with np.errstate(all="ignore"):
                total = np.where(kept, logits, 0).sum(axis, keepdims=True)
                logits = logits - total / kept.sum(axis, keepdims=True)
        return logits[where]


def _restricted(variant: Variant, read: frozenset[Key]) -> frozenset[object]:
    return frozenset(item for item in variant.items() if item[0] in read)
