"""All that a diff needs to know about one side, so that the model need not be run again."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from triptych.models.running.backends import HostArray
from triptych.verify.recording.values import Value


@dataclass(frozen=True)
class Output:
    array: HostArray
    end: int | None = None  # the value that it is
    typical_noise: float = 0.0  # the root mean square of what rounding moves it by
    largest_noise: float = 0.0
    unsteadiness: float = 0.0  # the most that it differed by between two calls


@dataclass(frozen=True)
class HeldWeight:
    array: HostArray
    first_use: int | None  # the first value that it went into, or None if it was never used
    trainable: bool = True


@dataclass(frozen=True)
class Backward:
    """The gradients of a fixed random mix of the outputs, by weight or as "input NAME"."""

    gradients: dict[str, Output]
    values: list[Value]


@dataclass(frozen=True, repr=False)
class Capture:
    """One call of one model. `diff` takes it, or its file, in a model's place."""

    framework: str
    precision: str
    inputs: dict[str, HostArray]
    outputs: dict[str, Output]
    values: list[Value] = field(default_factory=list)
    weights: dict[str, HeldWeight] = field(default_factory=dict)
    backward: Backward | None = None
    unrecorded: str = ""  # why there are no values

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which holds the inputs and the weights too."""
        from triptych.verify.diff.capture_files import write_capture

        write_capture(self, Path(path).expanduser())

    def __repr__(self) -> str:
        return (
            f"Capture({self.framework}, {self.precision}: {len(self.values):,} values, "
            f"{len(self.weights):,} weights)"
        )
