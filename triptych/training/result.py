"""What a finished run reports."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from triptych.output.display import Displayable
from triptych.output.terminal import printable
from triptych.running.backends import LABELS
from triptych.training.corpus import PairCounts


@dataclass(frozen=True)
class Validation:
    loss: float
    bleu: float
    signature: str
    example: dict[str, str]  # the first pair's source, translation and reference

    def metrics(self) -> dict[str, Any]:
        return {"validation_loss": self.loss, "bleu": self.bleu, "bleu_signature": self.signature}


@dataclass(frozen=True, repr=False)
class TrainingResult(Displayable):
    folder: Path
    impl: str
    parameters: int
    vocab_size: int
    training_pairs: PairCounts
    validation_pairs: PairCounts
    steps: int
    tokens: int  # source and target, without padding
    seconds: float  # in training steps and their compilation, over all of the run's sittings
    compilations: int  # by this call
    validation: Validation

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    def to_dict(self) -> dict[str, Any]:
        extras = {"folder": str(self.folder), "tokens_per_second": self.tokens_per_second}
        return asdict(self) | extras

    def __rich__(self) -> RenderableType:
        compilations = f", {self.compilations} compilations" if self.compilations else ""
        rows = {
            "model": f"{self.parameters:,} parameters, {self.vocab_size:,} subwords",
            "training": str(self.training_pairs),
            "validation": str(self.validation_pairs),
            LABELS[self.impl]: f"{self.steps:,} steps in {self.seconds:,.0f} s, "
            f"{self.tokens_per_second:,.0f} tokens a second{compilations}",
            "loss": f"{self.validation.loss:.3f}",
            "BLEU": f"{self.validation.bleu:.1f} ({self.validation.signature})",
            **self.validation.example,
            "saved in": str(self.folder),
        }
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold")
        grid.add_column(overflow="fold")
        for label, value in rows.items():
            grid.add_row(label, printable(value))
        return grid
