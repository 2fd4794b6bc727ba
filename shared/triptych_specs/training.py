"""What the training loop and the two training steps exchange, all as NumPy arrays."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Integer

from triptych_specs.config import TransformerConfig
from triptych_specs.layers import sublayers
from triptych_specs.weights import Weights

Array = Any  # of any framework
Offsets = Integer[np.ndarray, "sites"]

NOISE_PERIOD = 1_048_573  # a prime, so that the noise never repeats in step with a row


class Rows(NamedTuple):
    """A stack's input, (rows, width) each. A row holds several sentences, end to end."""

    ids: Array
    positions: Array  # from 0 in each sentence
    sentences: Array  # which sentence of the row a token belongs to, from 1; padding is 0
    types: Array = None


class PackedBatch(NamedTuple):
    """Sentence n of a target row translates sentence n of the source row."""

    src: Rows | None
    tgt: Rows | None
    labels: Array  # the token to predict at each position of `last`

    @property
    def last(self) -> Rows:
        """The input of the stack that makes the output."""
        rows = self.tgt or self.src
        assert rows is not None
        return rows

    @property
    def num_labels(self) -> int:
        return int(np.count_nonzero(self.last.sentences))

    @property
    def num_tokens(self) -> int:
        """Source and target tokens, without padding."""
        return sum(int(np.count_nonzero(rows.sentences)) for rows in (self.src, self.tgt) if rows)

    def map(self, function: Any) -> Self:
        """The batch with a function applied to each of its arrays."""
        src, tgt = (
            rows and Rows(*(None if array is None else function(array) for array in rows))
            for rows in (self.src, self.tgt)
        )
        return type(self)(src, tgt, function(self.labels))

    def divisible_by(self, shards: int) -> Self:
        """The batch with enough rows of padding to be cut into equal shards."""
        missing = -len(self.labels) % shards
        return self.map(lambda array: np.pad(array, ((0, missing), (0, 0)))) if missing else self


@dataclass(frozen=True)
class StepSettings:
    """All that a training step does the same each time. The defaults are the paper's."""

    label_smoothing: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.98
    epsilon: float = 1e-9
    weight_decay: float = 0.0  # decoupled, and on matrices only
    seed: int = 0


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


def dropout_noise(rate: float, seed: int, size: int) -> Float[np.ndarray, "noise"]:
    """Factors of 0 and 1 / (1 - rate), enough to take `size` of them from any offset.

    Each dropout mask is a slice of this. That costs no random numbers in the step, and gives both
    frameworks, and any number of processes, the same masks.
    """
    kept = np.random.default_rng([seed, 1]).random(NOISE_PERIOD) >= rate
    return np.resize(kept / (1 - rate), NOISE_PERIOD + size)


def dropout_offsets(config: TransformerConfig, seed: int, step: int) -> Offsets:
    """Where each mask of one step starts in the noise, in the order in which they are applied."""
    sites = sum(1 + config.num_layers(s) * len(sublayers(config, s)) for s in config.stacks)
    return np.random.default_rng([seed, 2, step]).integers(NOISE_PERIOD, size=sites)


def mask_size(config: TransformerConfig, batch: PackedBatch) -> int:
    """The size of the largest dropout mask that a batch needs."""
    return config.d_model * max(rows.ids.size for rows in (batch.src, batch.tgt) if rows)


def is_key_bias(name: str) -> bool:
    """A key bias adds the same to each of a query's scores, so its true gradient is zero.

    What the frameworks compute for it is rounding noise, which Adam would scale up to full steps.
    """
    return name.endswith(".key.bias")
