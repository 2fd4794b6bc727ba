"""The loss that gradients and training steps are compared on: predicting each next token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import log_softmax

from triptych.models.running.backends import get_backend
from triptych.models.running.batches import Batch
from triptych.system.terminal import Progress, quiet
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch, Rows, StepSettings
from triptych_specs.weights import Weight, Weights

SETTINGS = StepSettings()


@dataclass(frozen=True)
class Problem:
    """A model with float64 weights, a batch to train it on, and how to run."""

    config: TransformerConfig
    weights: Weights
    batch: Batch
    seed: int = 0
    device: str = "cpu"
    progress: Progress = quiet

    def loss(self) -> float:
        return reference_loss(self.config, self.weights, with_labels(self.config, self.batch))

    def direction(self, number: int) -> Weights:
        normal = np.random.default_rng([self.seed, number]).standard_normal
        return {name: normal(x.shape, np.float32) for name, x in self.weights.items()}

    def moved(self, direction: Weights, step: float) -> Self:
        moved = {name: x + np.float64(step) * direction[name] for name, x in self.weights.items()}
        return replace(self, weights=moved)


def without_head(config: TransformerConfig) -> TransformerConfig:
    """Training runs no task head, so it is compared on the states below one."""
    return config.replace(task_head="states") if config.num_labels else config


def with_labels(config: TransformerConfig, batch: Batch) -> PackedBatch:
    """The batch as the training steps take it, one sentence to a row.

    A model with no output layer has no logits. Its states stand in, as d_model classes.
    """
    rows: dict[str, Rows] = {}
    for side, padding in (("src", batch.src_padding), ("tgt", batch.tgt_padding)):
        if padding is not None:
            positions = np.broadcast_to(np.arange(padding.shape[1]), padding.shape).copy()
            sentences, types = (~padding).astype(int), batch.arguments.get(f"{side}_types")
            rows[side] = Rows(batch.arguments[side], positions, sentences, types)
    classes = config.vocab_size("decoder") if config.predicts_tokens else config.d_model
    labels = np.roll(list(rows.values())[-1].ids, -1, axis=1) % classes
    return PackedBatch(rows.get("src"), rows.get("tgt"), labels)


def reference_loss(
    config: TransformerConfig, weights: Mapping[str, Weight], batch: PackedBatch
) -> float:
    """The textbook's label-smoothed cross-entropy, from the NumPy model's ordinary call.

    The batch must have one sentence to a row.
    """
    arguments = {"src_types": batch.src and batch.src.types}
    for side, rows in (("src", batch.src), ("tgt", batch.tgt)):
        if rows is not None:
            arguments |= {side: rows.ids, f"{side}_padding": rows.sentences == 0}
    real = batch.last.sentences > 0
    logits = get_backend("numpy").build(config, weights)(**arguments)[real]
    wanted = np.full_like(logits, SETTINGS.label_smoothing / logits.shape[1])
    wanted[np.arange(len(logits)), batch.labels[real]] += 1 - SETTINGS.label_smoothing
    return float(-(wanted * log_softmax(logits, axis=1)).sum(axis=1).mean())
