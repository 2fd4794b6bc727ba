"""What a finished run reports."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from triptych.models.running.backends import LABELS
from triptych.system.display import Displayable
from triptych.system.terminal import printable
from triptych.training.corpus import PairCounts
from triptych.training.text_corpus import TextCounts


@dataclass(frozen=True)
class TranslationScores:
    loss: float
    bleu: float
    signature: str
    example: dict[str, str]  # the first pair's source, translation and reference

    def __str__(self) -> str:
        return f"validation loss {self.loss:.3f}, BLEU {self.bleu:.1f}"

    def metrics(self) -> dict[str, Any]:
        return {"validation_loss": self.loss, "bleu": self.bleu, "bleu_signature": self.signature}

    def rows(self) -> dict[str, str]:
        return {"BLEU": f"{self.bleu:.1f} ({self.signature})", **self.example}


@dataclass(frozen=True)
class LanguageScores:
    loss: float
    bits_per_byte: float
    sample: str

    def __str__(self) -> str:
        return f"validation loss {self.loss:.3f}, {self.bits_per_byte:.3f} bits per byte"

    def metrics(self) -> dict[str, Any]:
        return {"validation_loss": self.loss, "bits_per_byte": self.bits_per_byte}

    def rows(self) -> dict[str, str]:
        return {"bits per byte": f"{self.bits_per_byte:.3f}", "sample": self.sample}


Scores = TranslationScores | LanguageScores


@dataclass(frozen=True, repr=False)
class TrainingResult(Displayable):
    """A translation run counts its pairs, and a language model's its text. The others are None."""

    folder: Path
    impl: str
    parameters: int
    vocab_size: int
    steps: int
    tokens: int  # source and target, without padding
    seconds: float  # in training steps and their compilation, over all of the run's sittings
    compilations: int  # by this call
    validation: Scores
    expert_loads: dict[str, list[float]] | None = None  # each layer's, on the validation text
    training_pairs: PairCounts | None = None
    validation_pairs: PairCounts | None = None
    training_text: TextCounts | None = None
    validation_text: TextCounts | None = None

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    def to_dict(self) -> dict[str, Any]:
        extras = {"folder": str(self.folder), "tokens_per_second": self.tokens_per_second}
        return {key: value for key, value in asdict(self).items() if value is not None} | extras

    def __rich__(self) -> RenderableType:
        compilations = f", {self.compilations} compilations" if self.compilations else ""
        rows = {
            "model": f"{self.parameters:,} parameters, {self.vocab_size:,} subwords",
            "training": str(self.training_pairs or self.training_text),
            "validation": str(self.validation_pairs or self.validation_text),
            LABELS[self.impl]: f"{self.steps:,} steps in {self.seconds:,.0f} s, "
            f"{self.tokens_per_second:,.0f} tokens a second{compilations}",
            "loss": f"{self.validation.loss:.3f}",
            **self.validation.rows(),
            **{
                f"experts in {layer}": " ".join(f"{load:.1%}" for load in loads)
                for layer, loads in (self.expert_loads or {}).items()
            },
            "saved in": str(self.folder),
        }
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold")
        grid.add_column(overflow="fold")
        for label, value in rows.items():
            lines = value.split("\n") if label == "sample" else [value]
            grid.add_row(label, "\n".join(map(printable, lines)))
        return grid
