"""What a run needs to know of its task. There are two: translation.py and language.py."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import tokenizers

from triptych.models.generation.settings import GenerationSettings
from triptych.models.load import LoadedModel
from triptych.training.packing import Packer
from triptych.training.recipe import Recipe
from triptych.training.result import Scores
from triptych.training.snapshots import Snapshot
from triptych.training.windows import Windows
from triptych_specs.training import PackedBatch


class Task(Protocol):
    """A text in tokens, and how a model of it is judged."""

    @property
    def batches(self) -> Packer | Windows: ...

    held_out: list[PackedBatch]
    smooths_validation: bool
    generation: GenerationSettings  # for `triptych generate`, unless it is told otherwise
    counts: Mapping[str, Any]  # of the training text and of the held-out text, as a result has them

    def generate(self, model: LoadedModel) -> Iterator[str]: ...
    def score(self, loss: float, generated: list[str]) -> Scores: ...


class Text(Protocol):
    """What the files of a run hold."""

    name: str
    digest: str  # of the training text, whatever files it came from

    def learn_subwords(self, recipe: Recipe) -> tokenizers.Tokenizer: ...
    def task(self, run: Snapshot) -> Task: ...
