"""What is known of a model, whatever the batch size and the length."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from triptych.models.costs.state import States
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from triptych.models.checkpoints.stored_weights import UnusedTensor

TOWERS = ("vision", "audio", "connectors")  # the last is all else beside the text model
PARTS = ("embeddings", "mixers", "feed_forward", "experts", "norms", "output", *TOWERS, "other")


@dataclass(frozen=True)
class StoredTensors:
    """An account of every number in a checkpoint's weight files."""

    total: int
    used: int
    unused: "list[UnusedTensor]"


@dataclass(frozen=True)
class Published:
    """The weights as their makers store them."""

    format: str
    source: str  # headers or config
    bytes: int
    parts: dict[str, int]


@dataclass(repr=False, kw_only=True)
class Subject:
    """None stands for what is unknown, and then a note says why."""

    name: str
    table: Table = field(default_factory=dict)  # its config.json
    config: TransformerConfig | None = None  # if our formulas count it; without any towers
    built_as: str | None = None  # or else the class of transformers' that was counted
    parts: Counter[str] = field(default_factory=Counter)
    idle: int | None = None  # the parameters of the experts that a token does not go through
    extras: Counter[str] = field(default_factory=Counter)  # numbers that some people count too
    states: States | None = None
    max_len: int | None = None
    dtype: str = "float32"  # of all that is not quantised
    published: Published | None = None
    stored: StoredTensors | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def towers(self) -> int:
        return sum(self.parts[part] for part in TOWERS)

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.notes.append(f"Unknown: {what}, since {error}.")
