"""`compare --steps`: the optimiser in both frameworks, from the same weights and batches."""

import gc
from dataclasses import replace

import numpy as np

from triptych.models.running.backends import LABELS
from triptych.models.running.batches import Batch
from triptych.training.recipe import Recipe
from triptych.training.state import TrainingState
from triptych.training.steps import TRAINABLE, trainer_class
from triptych.verify.compare.objective import SETTINGS, Problem, with_labels
from triptych.verify.compare.training_result import Lockstep

_BATCHES, _WARMUP_STEPS, _STEPS_PER_REPORT = 4, 10, 10


def run_in_lockstep(problem: Problem, steps: int, learning_rate: float) -> Lockstep:
    """The very steps that `train` takes, with dropout off.

    Always in float64: Adam gives a gradient that is mere rounding as large a step as any other,
    so in float32 two right runs drift apart.
    """
    config, random = problem.config.replace(dropout=0), np.random.default_rng(problem.seed)
    variants = [problem.batch, *(_shuffled(problem.batch, random) for _ in range(_BATCHES - 1))]
    batches = [with_labels(config, variant) for variant in variants]
    schedule = Recipe(learning_rate=learning_rate, warmup_steps=_WARMUP_STEPS)
    rates = [schedule.rate(step + 1) for step in range(steps)]

    losses: dict[str, list[float]] = {impl: [] for impl in TRAINABLE}
    for impl in TRAINABLE:
        with trainer_class(impl, "float64", problem.device) as make_trainer:
            trainer = make_trainer(config, TrainingState.start(problem.weights), SETTINGS)
            for step, rate in enumerate(rates):
                if step % _STEPS_PER_REPORT == 0:
                    problem.progress(f"Training {LABELS[impl]}: step {step + 1} of {steps}")
                losses[impl].append(trainer.step(batches[step % _BATCHES], rate))
        del trainer
        gc.collect()  # so that only one model is held at a time
    return Lockstep(rates, losses)


def _shuffled(batch: Batch, random: np.random.Generator) -> Batch:
    """The same tokens and padding, with the tokens in another order."""
    arguments = dict(batch.arguments)
    for side, padding in (("src", batch.src_padding), ("tgt", batch.tgt_padding)):
        if padding is not None:
            arguments[side] = ids = arguments[side].copy()
            ids[~padding] = random.permutation(ids[~padding])
    return replace(batch, arguments=arguments)
