"""`compare --gradients`: PyTorch against Flax, and both against NumPy's finite differences."""

import gc
import math
from dataclasses import replace
from itertools import product

import numpy as np

from triptych.models.running.backends import LABELS
from triptych.training.state import TrainingState
from triptych.training.steps import TRAINABLE, trainer_class
from triptych.verify.agreement import TOLERANCES, relative_error
from triptych.verify.compare.objective import SETTINGS, Problem, with_labels
from triptych.verify.compare.result import ALIKE
from triptych.verify.compare.training_result import SLOPE_TOLERANCES, GradientComparison
from triptych_specs.weights import Weights

_DIRECTIONS = 2
# A long step may cross the kink of a ReLU, and a short one drowns in rounding. A wrong gradient
# matches at no step, so the best of them counts.
_STEPS = (1e-7, 1e-8, 1e-9, 1e-6, 1e-10)
_FLOAT32_NOISE, _NUDGES = 1e-6, 4


def compare_gradients(problem: Problem, dtype: str) -> GradientComparison:
    """The two frameworks get the weights rounded to `dtype`."""
    losses, gradients = {"numpy": problem.loss()}, {}
    for impl in TRAINABLE:
        problem.progress(f"Differentiating {LABELS[impl]} in {dtype}")
        losses[impl], gradients[impl] = _differentiate(problem, impl, dtype)

    problem.progress("Taking finite differences of NumPy in float64")
    slopes = [_slope_errors(problem, gradients, n, dtype) for n in range(_DIRECTIONS)]
    expected = np.array(losses["numpy"])
    result = GradientComparison(
        dtype,
        losses,
        loss_errors={impl: relative_error(np.array(losses[impl]), expected) for impl in TRAINABLE},
        errors=_errors(gradients["flax"], gradients["torch"]),
        slope_errors={impl: max(errors[impl] for errors in slopes) for impl in TRAINABLE},
    )
    del gradients
    error = max(result.error, *result.slope_errors.values())
    if result.ok or dtype == "float64" or not _jumps_by(error, problem):
        return result
    again = compare_gradients(problem, "float64")
    return replace(again, float32_error=result.error, float32_cause="a slope jumps within rounding")


def _differentiate(problem: Problem, impl: str, dtype: str) -> tuple[float, Weights]:
    gc.collect()  # so that only one model is held at a time
    weights = {name: x.astype(dtype, copy=False) for name, x in problem.weights.items()}
    with trainer_class(impl, dtype, problem.device) as make_trainer:
        trainer = make_trainer(problem.config, TrainingState.start(weights), SETTINGS, tuned=False)
        return trainer.gradients(with_labels(problem.config, problem.batch))


def _errors(actual: Weights, reference: Weights) -> dict[str, float]:
    """Each weight's largest difference, against the largest gradient of the whole model."""
    largest = float(np.max([np.abs(gradient).max() for gradient in reference.values()]))
    differences = {name: np.abs(actual[name] - reference[name]).max() for name in reference}
    return {name: _ratio(float(difference), largest) for name, difference in differences.items()}


def _slope_errors(
    problem: Problem, gradients: dict[str, Weights], number: int, dtype: str
) -> dict[str, float]:
    """Along a random direction, how far each gradient's slope is from NumPy's central difference.

    The unit is the gradient's norm, which is the typical slope along such a direction.
    """
    direction = problem.direction(number)
    slopes = {impl: _dot(gradient, direction) for impl, gradient in gradients.items()}
    norms = {impl: math.sqrt(_dot(gradient, gradient)) for impl, gradient in gradients.items()}
    errors = dict.fromkeys(gradients, math.inf)
    for step in _STEPS:
        ahead, behind = (problem.moved(direction, x).loss() for x in (step, -step))
        measured = (ahead - behind) / (2 * step)
        for impl, slope in slopes.items():
            errors[impl] = min(errors[impl], _ratio(abs(slope - measured), norms[impl]))
        if max(errors.values()) <= SLOPE_TOLERANCES[dtype]:
            break
    return errors


def _jumps_by(error: float, problem: Problem) -> bool:
    """Whether the gradient in float64 moves that much when the weights move as float32 rounds.

    It does at the corner of a ReLU or a clamp, and where a router ties.
    """

    def gradient(number: int, step: float) -> Weights:
        noise = {k: x * problem.weights[k].std() for k, x in problem.direction(number).items()}
        return _differentiate(problem.moved(noise, step), "torch", "float64")[1]

    exact, least = gradient(0, 0), max(error / ALIKE, TOLERANCES["float32"].gradient)
    nudges = product(range(_NUDGES), (_FLOAT32_NOISE, -_FLOAT32_NOISE))
    return any(least < max(_errors(gradient(*x), exact).values()) < math.inf for x in nudges)


def _dot(a: Weights, b: Weights) -> float:
    return sum(float(np.vdot(a[name].astype(np.float64), b[name])) for name in a)


def _ratio(difference: float, scale: float) -> float:
    """NaN or infinity on either side fails."""
    if not (math.isfinite(difference) and math.isfinite(scale)):
        return math.inf
    return difference / scale if scale else (math.inf if difference else 0.0)
