"""Finding the value of a knob that is a number, where no usual value fits."""

import math
from collections.abc import Iterator

import numpy as np

from triptych.checking.knobs import Variant, changed, defaults, scopes
from triptych.checking.lab import Lab
from triptych.checking.moves import sites_of
from triptych.checking.probes import Probe
from triptych.checking.variant import Run

NUMBERS = ("token_scale", "divisor", "base", "eps", "logit_scale")  # these may take any value
MOST_DIGITS = 7  # all that float32 holds
NEWTON_STEPS, SLOPE_STEP, CONVERGED = 8, 1e-4, 1e-7
LONGEST_STEP = 1.5  # in the logarithm: far from the answer, the slope is a poor guide


def tuned(lab: Lab, start: Variant, probe: Probe, focus: tuple[str, ...]) -> Iterator[Variant]:
    """Variants that match once a number is fitted."""
    read = lab.fit(start, probe).read
    for knob in NUMBERS:
        every = sites_of(lab.config, knob)
        sites = [site for site in every if (knob, site) in read and site.startswith(focus)]
        if not sites:
            continue
        value = _fitted(lab, start, probe, knob, sites)
        for digits in range(1, MOST_DIGITS + 1):
            setting = {(knob, site): float(f"{value:.{digits}g}") for site in sites}
            if lab.matches(changed(lab.config, start, setting), probe):
                for scope in (*scopes(every), sites):
                    move = {(knob, site): setting[knob, sites[0]] for site in scope}
                    if lab.matches(found := changed(lab.config, start, move), probe):
                        yield found
                break


def _fitted(lab: Lab, start: Variant, probe: Probe, knob: str, sites: list[str]) -> float:
    """Gauss-Newton on the logarithm of one number."""

    def residual(log: float) -> np.ndarray:
        variant = {**start, **{(knob, site): math.exp(log) for site in sites}}
        return lab.residual(Run(lab.config, variant, probe, np.float64)).ravel()

    log = math.log(start.get((knob, sites[0]), defaults(lab.config)[knob, sites[0]]))
    for _ in range(NEWTON_STEPS):
        here = residual(log)
        with np.errstate(all="ignore"):
            slope = (residual(log + SLOPE_STEP) - here) / SLOPE_STEP
            step = -(slope @ here) / (slope @ slope)
        if not abs(step) > CONVERGED:
            break
        log += float(np.clip(step, -LONGEST_STEP, LONGEST_STEP))
    return math.exp(log)
