"""`compare --gradients`: PyTorch against Flax, and both against NumPy's finite differences."""

import gc
import math
from dataclasses import replace

import numpy as np

from triptych.models.running.backends import LABELS, get_backend
from triptych.models.running.batches import Batch
from triptych.system.terminal import Progress
from triptych.training.state import TrainingState
from triptych.training.steps import TRAINABLE, trainer_class
from triptych.verify.agreement import relative_error
from triptych.verify.compare.objective import SETTINGS, reference_loss, with_labels
from triptych.verify.compare.rounding import router_margins
from triptych.verify.compare.training_result import SLOPE_TOLERANCES, GradientComparison
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch
from triptych_specs.weights import Weights

_DIRECTIONS = 2
# A long step may cross the kink of a ReLU, and a short one drowns in rounding. A wrong gradient
# matches at no step, so the best of them counts.
_STEPS = (1e-7, 1e-8, 1e-9, 1e-6, 1e-10)
_FLOAT32_NOISE = 1e-6


def compare_gradients(
    config: TransformerConfig,
    weights: Weights,
    batch: Batch,
    dtype: str,
    seed: int,
    device: str,
    progress: Progress,
) -> GradientComparison:
    """`weights` are float64, and are rounded to `dtype` for the two frameworks."""
    labelled = with_labels(config, batch)
    losses, gradients = {"numpy": reference_loss(config, weights, labelled)}, {}
    state = TrainingState.start({name: x.astype(dtype, copy=False) for name, x in weights.items()})
    for impl in TRAINABLE:
        progress(f"Differentiating {LABELS[impl]} in {dtype}")
        with trainer_class(impl, dtype, device) as make_trainer:
            trainer = make_trainer(config, state, SETTINGS, tuned=False)
            losses[impl], gradients[impl] = trainer.gradients(labelled)
        del trainer
        gc.collect()  # so that only one model is held at a time

    progress("Taking finite differences of NumPy in float64")
    slopes = [
        _slope_errors(config, weights, labelled, gradients, [seed, n], SLOPE_TOLERANCES[dtype])
        for n in range(_DIRECTIONS)
    ]
    result = GradientComparison(
        dtype,
        losses,
        loss_errors={
            impl: relative_error(np.array(losses[impl]), np.array(losses["numpy"]))
            for impl in TRAINABLE
        },
        errors=_errors(gradients["flax"], gradients["torch"]),
        slope_errors={impl: max(errors[impl] for errors in slopes) for impl in TRAINABLE},
    )
    if not result.ok and dtype == "float32" and (jump := _jump(config, weights, batch)):
        del gradients, state
        again = compare_gradients(config, weights, batch, "float64", seed, device, progress)
        return replace(again, float32_error=result.error, float32_cause=jump)
    return result


def _errors(actual: Weights, reference: Weights) -> dict[str, float]:
    """Each weight's largest difference, against the largest gradient of the whole model."""
    largest = float(np.max([np.abs(gradient).max() for gradient in reference.values()]))
    differences = {name: np.abs(actual[name] - reference[name]).max() for name in reference}
    return {name: _ratio(float(difference), largest) for name, difference in differences.items()}


def _slope_errors(
    config: TransformerConfig,
    weights: Weights,
    batch: PackedBatch,
    gradients: dict[str, Weights],
    seed: list[int],
    tolerance: float,
) -> dict[str, float]:
    """Along a random direction, how far each gradient's slope is from NumPy's central difference.

    The unit is the gradient's norm, which is the typical slope along such a direction.
    """
    random = np.random.default_rng(seed)
    direction = {name: random.standard_normal(x.shape, np.float32) for name, x in weights.items()}

    def loss_at(step: float) -> float:
        moved = {name: x + np.float64(step) * direction[name] for name, x in weights.items()}
        return reference_loss(config, moved, batch)

    slopes = {impl: _dot(gradient, direction) for impl, gradient in gradients.items()}
    norms = {impl: math.sqrt(_dot(gradient, gradient)) for impl, gradient in gradients.items()}
    errors = dict.fromkeys(gradients, math.inf)
    for step in _STEPS:
        measured = (loss_at(step) - loss_at(-step)) / (2 * step)
        for impl, slope in slopes.items():
            errors[impl] = min(errors[impl], _ratio(abs(slope - measured), norms[impl]))
        if max(errors.values()) <= tolerance:
            break
    return errors


def _jump(config: TransformerConfig, weights: Weights, batch: Batch) -> str | None:
    """Where float32's rounding decides a slope, so that two right gradients differ."""
    trace = get_backend("numpy").build(config, weights).trace(**batch.arguments)
    if any(x < _FLOAT32_NOISE for x in router_margins(config, trace, batch).values()):
        return "a router's choice of experts ties within rounding"
    if config.activation != "relu":
        return None
    read = "feed_forward.gate" if config.gated_feed_forward else "feed_forward.hidden"
    inputs = [np.abs(x) for name, x in trace.items() if name.endswith(read)]
    if any(x.min() < _FLOAT32_NOISE * x.max() for x in inputs):
        return "a ReLU's input is within rounding of 0, where its slope jumps"
    if any(name.endswith(".router") for name in trace):
        return "the slope of an expert's ReLU, whose input is not traced, may jump"
    return None


def _dot(a: Weights, b: Weights) -> float:
    return sum(float(np.vdot(a[name].astype(np.float64), b[name])) for name in a)


def _ratio(difference: float, scale: float) -> float:
    """NaN or infinity on either side fails."""
    if not (math.isfinite(difference) and math.isfinite(scale)):
        return math.inf
    return difference / scale if scale else (math.inf if difference else 0.0)
