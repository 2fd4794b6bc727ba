"""Runs the port and the variants on probes, and measures how far apart they are."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from triptych.checking.knobs import Key, Variant
from triptych.checking.ladder import Ladder
from triptych.checking.port import Port
from triptych.checking.probes import Probe
from triptych.checking.variant import Impossible, Run
from triptych_specs.errors import InputError

Output = Float[np.ndarray, "batch len width"]
Rows = Float[np.ndarray, "positions columns"]

SEARCH_COLUMNS = 128  # of a large vocabulary: they show the whole of the last state's direction


class Softmax(NamedTuple):
    """What a port did to its logits."""

    log: bool
    axis: int


@dataclass(frozen=True)
class Fit:
    error: float  # as `triptych.running.agreement` defines it
    score: float  # the mean log error per position: it rewards matching some positions exactly
    read: frozenset[Key] = frozenset()


class Lab:
    def __init__(
        self, port: Port, ladder: Ladder, softmax: Softmax | None = None, noise: float = 0.0
    ) -> None:
        self.port, self.ladder, self.config = port, ladder, ladder.config
        self.softmax, self.noise = softmax, noise
        self.work = 0.0  # roughly in seconds, but counted, so that a check is repeatable
        self._outputs: dict[Probe, Output | None] = {}
        self._targets: dict[tuple[Probe, int | None], tuple[Rows, Bool[np.ndarray, "..."]]] = {}
        self._fits: dict[Probe, dict[frozenset[Key], dict[frozenset[object], Fit]]] = {}
        self._closest: dict[tuple[Probe, frozenset[object]], tuple[float, float]] = {}

    def output(self, probe: Probe) -> Output | None:
        """The port's output, or None if it refuses an optional probe."""
        if probe not in self._outputs:
            try:
                self._outputs[probe] = self.port(probe)["output"]
            except InputError:
                if probe.whole and not probe.optional:
                    raise
                self._outputs[probe] = None
        return self._outputs[probe]

    def usable(self, probe: Probe) -> bool:
        """Whether the port's answer can be compared, with precision to spare."""
        if self.noise and probe.tolerance > self.ladder.ordinary.tolerance:
            return False
        return self.output(probe) is not None and self._target(probe, SEARCH_COLUMNS)[0].size > 0

    def tolerance(self, probe: Probe) -> float:
        tolerance = max(probe.tolerance, self.noise)
        if self.softmax:  # rounding is relative to the log-probabilities, not to faint logits
            tolerance += 2e-6 / max(np.abs(self._target(probe, SEARCH_COLUMNS)[0]).max(), 1e-3)
        return float(tolerance)

    def residual(self, run: Run, columns: int | None = SEARCH_COLUMNS) -> Rows:
        """The variant's output less the port's, relative to the largest value of the former."""
        target, where = self._target(run.probe, columns)
        try:
            rows = self._rows(run.output(columns), where)
        except Impossible:
            return np.full_like(target, np.inf)
        finally:
            self.work += len(run.read) * (5e-6 + self.config.d_model * 3e-8)
            self.work += run.multiplications * 6e-11
        with np.errstate(all="ignore"):
            return (rows - target) / max(np.abs(rows).max(), 1e-30)

    def fit(self, variant: Variant, probe: Probe) -> Fit:
        """Variants that differ only in knobs which a run never read share its result."""
        known = self._fits.setdefault(probe, {})
        for read in list(known)[:4]:
            if found := known[read].get(_restricted(variant, read)):
                return found
        run = Run(self.config, variant, probe)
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
        return self._in_float64(variant, probe)[0]

    def confirms(self, variant: Variant, probe: Probe) -> bool:
        """`matches`, measured with care."""
        if not probe.whole:
            return self.matches(variant, probe)
        error, rounding = self._in_float64(variant, probe)
        return error <= max(self.tolerance(probe), 8 * rounding)

    def _in_float64(self, variant: Variant, probe: Probe) -> tuple[float, float]:
        """The error, and the part that float32 explains: some faults amplify rounding."""
        key = (probe, frozenset(variant.items()))
        if key not in self._closest:
            exact = self.residual(Run(self.config, variant, probe, np.float64), None)
            error, rounding = float(np.nan_to_num(np.abs(exact), nan=np.inf).max()), 0.0
            if variant and self.tolerance(probe) < error < 100 * self.tolerance(probe):
                rounded = self.residual(Run(self.config, variant, probe), None)
                rounding = float(np.abs(rounded - exact).max())
            self._closest[key] = error, rounding
        return self._closest[key]

    def _target(self, probe: Probe, columns: int | None) -> tuple[Rows, Bool[np.ndarray, "..."]]:
        """The port's logits where they are defined and finite. NaN is judged elsewhere."""
        if (probe, columns) not in self._targets:
            output = self.output(probe)
            assert output is not None
            output = output[..., :columns]
            if self.softmax and not self.softmax.log:
                with np.errstate(all="ignore"):
                    output = np.log(np.where(output > 1e-36, output, 0).astype(np.float64))
            where = probe.defined & np.isfinite(output).all(axis=2)
            self._targets[probe, columns] = self._rows(output, where), where
        return self._targets[probe, columns]

    def _rows(self, logits: Output, where: Bool[np.ndarray, "batch len"]) -> Rows:
        if self.softmax:  # which forgets a constant along its axis
            kept, axis = np.broadcast_to(where[..., None], logits.shape), self.softmax.axis
            with np.errstate(all="ignore"):
                total = np.where(kept, logits, 0).sum(axis, keepdims=True)
                logits = logits - total / kept.sum(axis, keepdims=True)
        return logits[where]


def _restricted(variant: Variant, read: frozenset[Key]) -> frozenset[object]:
    return frozenset(item for item in variant.items() if item[0] in read)
