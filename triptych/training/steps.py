"""The two frameworks' training steps, behind one interface. Each is imported on first use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import numpy as np

from triptych.models.running.backends import get_backend
from triptych.training.state import TrainingState
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.training import PackedBatch
from triptych_specs.weights import Weights

TRAINABLE = ("torch", "flax")


class Trainer(Protocol):
    """What each module of `trainers` defines."""

    compilations: int

    def step(self, batch: PackedBatch, learning_rate: float) -> float: ...
    def loss(self, batch: PackedBatch, smoothed: bool = True) -> float: ...
    def gradients(self, batch: PackedBatch) -> tuple[float, Weights]: ...
    def tokens_by_expert(self, batch: PackedBatch) -> dict[str, list[int]]: ...
    def state(self) -> TrainingState: ...
    def layers(self) -> Sequence[object]: ...


def mean_loss(loss: Callable[[PackedBatch], float], batches: Sequence[PackedBatch]) -> float:
    """Per label, over batches that hold unequal numbers of them."""
    total = sum(loss(batch) * batch.num_labels for batch in batches)
    return total / sum(batch.num_labels for batch in batches)


def expert_loads(trainer: Trainer, batches: Sequence[PackedBatch]) -> dict[str, list[float]]:
    """For each layer that has experts, the share of its choices that fell on each of them."""
    counts = [trainer.tokens_by_expert(batch) for batch in batches]
    totals = {layer: np.sum([count[layer] for count in counts], axis=0) for layer in counts[0]}
    return {layer: (total / total.sum()).tolist() for layer, total in totals.items()}


def check_trainable(impl: str) -> None:
    if impl not in TRAINABLE:
        hint = ": NumPy has no gradients" if impl == "numpy" else did_you_mean(impl, TRAINABLE)
        raise InputError(f"impl must be torch or flax, not {impl!r}{hint}")


@contextmanager
def trainer_class(impl: str, dtype: str, device: str = "cpu") -> Iterator[Callable[..., Trainer]]:
    """A framework's `Trainer(config, state, settings)`, to be made and used inside this block."""
    check_trainable(impl)
    with get_backend(impl, device).running(dtype):
        yield partial(_import_trainer(impl), device=device)


def _import_trainer(impl: str) -> Callable[..., Trainer]:
    if impl == "torch":
        from triptych.training.trainers.in_torch import TorchTrainer

        return TorchTrainer
    from triptych.training.trainers.in_flax import FlaxTrainer

    return FlaxTrainer
