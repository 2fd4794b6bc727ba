"""A private copy of somebody's model, in evaluation mode, whose tensors can be rewritten."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Ids
from triptych.verify.check.modules.flow import Flow
from triptych.verify.check.port import Mode
from triptych.verify.user_models.contents import is_module
from triptych.verify.user_models.crashes import their_code
from triptych_specs.errors import InputError

Call = Callable[[Any, Any, Any], Any]  # model, src, tgt


class Model(ABC):
    module: Any
    was_training: bool = False
    half_precision: str | None = None  # the dtype that it was stored in, if that is one
    fused: bool = False  # whether stock layers may swap their Python code for a fused kernel
    ways_to_stop_dropout: Mapping[str, Mode] = {}

    @abstractmethod
    def run(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        """`call` must return one array."""

    @abstractmethod
    def trace(self, call: Call, src: Ids | None, tgt: Ids | None) -> Flow: ...

    @abstractmethod
    def parameters(self) -> Mapping[str, Any]:
        """The arrays that it learns, by path. A lazy model has them only once it has run."""

    @abstractmethod
    def rewrite(self, path: str, write: Callable[[HostArray], None]) -> None:
        """Have `write` change a parameter's values, which it gets as a NumPy array."""

    def own(self, call: Call) -> Call:
        """The call, with the copy in place of the original wherever it closes over that."""
        return call

    def set_training(self, training: bool) -> bool:
        """Switch to the code that runs in training, less dropout. False if there is no switch."""
        return False


def model_from(value: Any, name: str) -> Any:
    """The model that it is, or that it builds when called with no arguments. None for a port."""
    if is_module(value):
        return value
    parameters = inspect.signature(value).parameters.values()
    if not isinstance(value, type) and any(x.default is x.empty for x in parameters):
        return None
    with their_code(name, echo=True):
        built = value()
    if not is_module(built):
        raise InputError(
            f"{name} takes no arguments, but returned no model: {type(built).__name__}"
        )
    return built


def holds_sinusoids(table: HostArray) -> bool:
    """Position 0 has sines of 0 and cosines of 1, which no training leaves in place."""
    if table.ndim < 2:
        return False
    rows = table.reshape(-1, table.shape[-1])[:2].astype(np.float32)
    # Some tables begin with a row of zeros for padding.
    return any(set(row) == {0, 1} and row.sum() == len(row) // 2 for row in rows)
