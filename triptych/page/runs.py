"""Training runs, as their metrics.jsonl tells them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from triptych.models.running.backends import LABELS
from triptych.system.textfiles import read_lines
from triptych_specs.errors import InputError

MOST_POINTS = 300

Figure = Annotated[float, Field(ge=0, lt=1e18)]


class Metrics(BaseModel):
    """One line: a training step or a validation."""

    step: Annotated[int, Field(ge=0, lt=10**18)]
    loss: Figure | None = None
    tokens: Figure | None = None
    seconds: Figure | None = None
    validation_loss: Figure | None = None
    bleu: Figure | None = None
    bits_per_byte: Figure | None = None
    bleu_signature: str | None = None
    impl: str | None = None
    hardware: str | None = None


@dataclass(frozen=True)
class Run:
    name: str
    lines: list[Metrics]

    def points(self, figure: str) -> list[tuple[float, float]]:
        pairs = ((line.step, getattr(line, figure)) for line in self.lines)
        return [(step, value) for step, value in pairs if value is not None]

    def last(self, figure: str) -> float | None:
        return next((value for _, value in reversed(self.points(figure))), None)

    def distinct(self, field: str) -> list[str]:
        """A run that was resumed may have had several frameworks and machines."""
        return list(dict.fromkeys(filter(None, (getattr(line, field) for line in self.lines))))

    @property
    def frameworks(self) -> str:
        return ", then ".join(LABELS.get(impl, impl) for impl in self.distinct("impl"))

    @property
    def label(self) -> str:
        return f"{self.name} ({self.frameworks})" if self.frameworks else self.name


def read_run(path: Path) -> Run:
    """`path` is a run's folder, or the metrics.jsonl in it."""
    file = path / "metrics.jsonl" if path.is_dir() else path
    texts, lines = list(read_lines(file)), []
    for number, text in enumerate(texts, start=1):
        try:
            lines.append(Metrics.model_validate_json(text))
        except ValidationError as error:
            problem = error.errors()[0]
            if lines and number == len(texts) and problem["type"] == "json_invalid":
                break  # a run that is still going, or was killed, may end in half a line
            cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
            raise InputError(f"{file}, line {number}, is not a run's metrics: {cause}") from None
    run = Run(file.resolve().parent.name, lines)
    if not run.points("loss"):
        raise InputError(f"{file} holds no training step yet")
    return run


def thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The means of neighbouring steps, so that a long run does not grow the page."""
    groups = np.array_split(np.array(points), min(len(points), MOST_POINTS))
    return [(float(step), float(value)) for step, value in (x.mean(axis=0) for x in groups)]
