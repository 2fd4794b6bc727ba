"""A subject that is a framework's module, and so can be copied and given other weights."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Self

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.user_models.arrays import Array, to_numpy
from triptych.verify.user_models.subjects import Call, Subject

Mode = Callable[[], contextlib.AbstractContextManager[object]]


class Module(Subject, ABC):
    """Whatever changes the model is meant for a `private_copy()`."""

    half_precision: str | None = None  # the dtype of the model that this is a copy of, if it is one

    @abstractmethod
    def private_copy(self) -> Self:
        """A private copy, which runs in evaluation mode and in at least float32."""

    @abstractmethod
    def run_rewritten(self, call: Call, *inputs: HostArray | None) -> Array:
        """`run`, without gradients and on the rewritten weights. `call` must return one array."""

    @abstractmethod
    def rewrite(self, path: str, write: Callable[[HostArray], None]) -> None:
        """Have `write` change a parameter's values, which it gets as a NumPy array."""

    @abstractmethod
    def _is_learned(self, array: Array) -> bool:
        """Whether the framework would train this one of the `weights`."""

    @cached_property
    def parameters(self) -> dict[str, Array]:
        """The arrays that it learns, by path. A lazy model has them only once it has run."""
        arrays = {path: weight.array for path, weight in self.weights().items() if weight.trainable}
        return {p: x for p, x in arrays.items() if self._is_learned(x) and not _holds_sinusoids(x)}

    @property
    def ways_to_stop_dropout(self) -> Mapping[str, Mode]:
        """For dropout that evaluation mode does not reach, by what each way does."""
        return {}

    def redirected(self, call: Call) -> Call:
        """The call, with this copy in place of the original wherever it closes over that."""
        return call

    def require_own_parameters(self, call: Call, *inputs: HostArray | None) -> None:
        """Refuse a call that uses a parameter which training the model would never reach."""

    def set_training(self, training: bool) -> bool:
        """Switch to the code that runs in training, less dropout. False if there is no switch."""
        return False


def _holds_sinusoids(table: Array) -> bool:
    """Position 0 has sines of 0 and cosines of 1, which no training leaves in place."""
    if table.ndim < 2 or 0 in table.shape:
        return False
    rows = to_numpy(table).reshape(-1, table.shape[-1])[:2].astype(np.float32)
    # Some tables begin with a row of zeros for padding.
    return any(set(row) == {0, 1} and row.sum() == len(row) // 2 for row in rows)
