"""Finding the value of a fault that is a number, where no usual value fits."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from triptych.verify.check.altered import Altered
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.faults import FAULTS, changed, defaults
from triptych.verify.check.faults.fault import Fault, Variant, at
from triptych.verify.check.probes import Probe
from triptych.verify.check.sites import Site, scopes

MOST_DIGITS = 7  # all that float32 holds
NEWTON_STEPS, SLOPE_STEP, CONVERGED = 8, 1e-4, 1e-7
LONGEST_STEP = 1.5  # in the logarithm: far from the answer, the slope is a poor guide
NEAR, FAR = 0.5, 10.0  # likewise
FIRST_GUESS = 10.0  # for a number that is switched off, such as a cap


def fitted(
    comparison: Comparison, start: Variant, probe: Probe, focus: tuple[str, ...]
) -> Iterator[Variant]:
    """Variants that match once a number is fitted."""
    config, read = comparison.config, Altered(start, probe).read
    for fault in (
        fault for fault in FAULTS if fault.fitted and (fault.shows_late or not probe.long)
    ):
        every = fault.sites(config)
        sites = [site for site in every if (fault, site) in read and site.startswith(focus)]
        for value in _roundings(_fit(comparison, start, probe, fault, sites)) if sites else ():
            if comparison.matches(changed(config, start, at(sites, {fault: value})), probe):
                for scope in (*scopes(every), *fault.more_scopes(config), sites):
                    found = changed(config, start, at(scope, {fault: value}))
                    if comparison.matches(found, probe):
                        yield found
                break


def _roundings(value: float) -> list[float]:
    """The roundest first. Scales are often the roots of whole numbers."""
    rounded = [float(f"{value:.{digits}g}") for digits in range(1, MOST_DIGITS + 1)]
    roots = [math.sqrt(round(value**2)), round(value**-2) ** -0.5 if 0.01 < value < 1 else 0]
    return [*rounded[:3], *filter(None, roots), *rounded[3:]]


def _fit(
    comparison: Comparison, start: Variant, probe: Probe, fault: Fault, sites: list[Site]
) -> float:
    """Gauss-Newton on the logarithm of one number."""

    @cache
    def residual(log: float) -> np.ndarray:
        variant = {**start, **at(sites, {fault: math.exp(log)})}
        return comparison.residual(Altered(variant, probe, np.float64)).ravel()

    def miss(log: float) -> float:
        return float(np.linalg.norm(residual(log)))

    key = (fault, sites[0])
    log = math.log(start.get(key, defaults(comparison.config)[key]) or FIRST_GUESS)
    for _ in range(NEWTON_STEPS):
        here = residual(log)
        with np.errstate(all="ignore"):
            slope = (residual(log + SLOPE_STEP) - here) / SLOPE_STEP
            step = -(slope @ here) / (slope @ slope)
        if not abs(step) > CONVERGED:
            break
        step = float(np.clip(step, -LONGEST_STEP, LONGEST_STEP))
        # A grossly wrong number lies many such steps away, so the step doubles while that helps.
        while NEAR < abs(step) < FAR and miss(log + 2 * step) < miss(log + step):
            step *= 2
        log += step
    return math.exp(log)
