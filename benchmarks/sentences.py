"""The sentences that the workloads read: ours, or those in a folder."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from triptych.system.textfiles import read_lines
from triptych_specs.errors import InputError

COUNT = 32
_START, _END, _FIRST_WORD = 1, 2, 3  # 0 is padding


@dataclass(frozen=True)
class Sentences:
    origin: str
    english: list[str]
    german: list[str]

    def word_ids(self) -> tuple[list[list[int]], list[list[int]]]:
        """Sources and targets with an id for each word: to random weights, only lengths matter."""
        ids: dict[str, int] = {}

        def number(text: str) -> list[int]:
            words = re.findall(r"\w+|\S", text)
            return [ids.setdefault(word, _FIRST_WORD + len(ids)) for word in words]

        sources = [[*number(text), _END] for text in self.english]
        return sources, [[_START, *number(text)] for text in self.german]


def read_sentences(folder: Path) -> Sentences:
    """The first lines of the first NAME.en, or NAME.en.gz, and of the NAME.de beside it."""
    found = sorted([*folder.glob("*.en"), *folder.glob("*.en.gz")])
    if not found:
        raise InputError(f"{folder} holds no file named NAME.en or NAME.en.gz")
    name, _, suffix = found[0].name.rpartition(".en")
    english, german = (_first_lines(folder / f"{name}.{side}{suffix}") for side in ("en", "de"))
    return Sentences(f"from {name}", english, german)


def _first_lines(path: Path) -> list[str]:
    lines = list(itertools.islice(read_lines(path), COUNT))
    if len(lines) < COUNT:
        raise InputError(f"{path} has {len(lines)} lines, but {COUNT} are needed")
    return lines


# Written by a language model, as captions of about the lengths that Multi30k has.
_OURS = Path(__file__).with_name("data")
MODEL_WRITTEN = Sentences(
    "model-written", _first_lines(_OURS / "captions.en"), _first_lines(_OURS / "captions.de")
)
