"""What the two training steps are given: a batch, and their settings."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import describe_layer

Array = Any  # of any framework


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
    balancing_weight: float = 0.0  # of the loss that evens out the experts' loads
    seed: int = 0
    clip_norm: float | None = None  # the most that the gradient of all weights together may have
    micro_batches: int = 1  # how many parts of a batch are differentiated one after another


def has_no_gradient(config: TransformerConfig, name: str) -> bool:
    """Whether a weight's gradient is zero whatever the input, as most key biases' is.

    What the frameworks compute for it is rounding noise, which Adam would scale up to full steps.
    """
    stack, kind, *path = name.split(".", 3)
    if kind != "layers":
        return False
    parts = describe_layer(config, cast(Stack, stack), int(path[0])).sublayers
    return any(path[1] == f"{part.name}.{x}" for part in parts for x in part.without_gradient())
