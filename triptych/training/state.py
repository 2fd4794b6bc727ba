"""What a run's next step depends on, in the form that either framework loads."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from triptych_specs.weights import Weights


@dataclass(frozen=True)
class TrainingState:
    """The weights and Adam's moments, all under the weights' names, after `step` updates."""

    weights: Weights
    first_moments: Weights
    second_moments: Weights
    step: int

    @classmethod
    def start(cls, weights: Weights) -> Self:
        zeros = {name: np.zeros_like(weight) for name, weight in weights.items()}
        return cls(weights, zeros, zeros, step=0)
