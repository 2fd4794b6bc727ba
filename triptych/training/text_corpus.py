"""One text file, from its lines to token ids on disk. It is never held in memory."""

import hashlib
import itertools
import math
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Integer

from triptych.models.text.tokenization import Tokenizer
from triptych.system.textfiles import read_lines
from triptych.training.subwords import require_known
from triptych_specs.errors import InputError

Tokens = Integer[np.ndarray, " tokens"]

_LONGEST_PASSAGE, _FEWEST_PASSAGES, _FEWEST_BYTES = 2000, 20, 200
_ENDS = ("(?<=\n)", "(?= )", "")
_LINES_AT_ONCE, _PASSAGES_AT_ONCE = 1000, 500
_MOST_HELD_OUT = 0.1  # of the text
_BYTES_FOR_SUBWORDS = 20_000_000  # learning them takes many times that in memory


@dataclass(frozen=True)
class TextCounts:
    bytes: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.bytes:,} bytes in {self.tokens:,} tokens"


class TextCorpus:
    """A text whose last passages are held out: `validation_bytes`, or a tenth if that is less.

    The parts do not depend on the tokenizer, so any two models' bits per byte can be compared.
    """

    def __init__(self, path: Path, validation_bytes: int) -> None:
        if path.is_fifo() or path.is_char_device():
            raise InputError(
                f"{path} is a pipe or a device, and a corpus is read several times: "
                "save the text in a file"
            )
        self._passages = partial(_passages, path, _LONGEST_PASSAGE)
        digest, sizes = hashlib.sha256(), []
        for passage in map(str.encode, self._passages()):
            digest.update(passage)
            sizes.append(len(passage))
        self.digest = digest.hexdigest()
        if sum(sizes) < _FEWEST_BYTES:
            raise InputError(
                f"{path} has {sum(sizes)} bytes of text, and a corpus needs {_FEWEST_BYTES}"
            )
        if len(sizes) < _FEWEST_PASSAGES:  # too coarse to hold out a tenth
            self._passages = partial(
                _passages, path, sum(map(len, self._passages())) // _FEWEST_PASSAGES
            )
            sizes = [len(passage.encode()) for passage in self._passages()]
        most = min(validation_bytes, _MOST_HELD_OUT * sum(sizes))
        self._split = len(sizes) - max(int((np.cumsum(sizes[::-1]) <= most).sum()), 1)
        self.training_bytes = sum(sizes[: self._split])
        self.validation_bytes = sum(sizes[self._split :])

    def for_subwords(self) -> Iterator[str]:
        """The training part or, of a large one, an even sample."""
        stride = math.ceil(self.training_bytes / _BYTES_FOR_SUBWORDS)
        return itertools.islice(self._passages(), 0, self._split, stride)

    def encode(self, tokenizer: Tokenizer, vocab_size: int) -> tuple[Tokens, Tokens]:
        """The training part's ids, and the held-out part's."""
        passages = self._passages()
        training = _on_disk(itertools.islice(passages, self._split), tokenizer, vocab_size)
        return training, _on_disk(passages, tokenizer, vocab_size)


def _passages(path: Path, longest: int) -> Iterator[str]:
    """The text in NFC, with LF after every line, and without the blank lines at its end.

    Each passage is tokenized on its own, so it ends with a line or, failing that, before a space.
    """
    passage = re.compile("|".join(f".{{1,{longest}}}{end}" for end in _ENDS), re.DOTALL)
    lines, blank = read_lines(path), ""
    while block := [*itertools.islice(lines, _LINES_AT_ONCE)]:
        text = blank + unicodedata.normalize("NFC", "\n".join(block)) + "\n"
        end = text.find("\n", last) + 1 if (last := len(text.rstrip())) else 0
        blank = text[end:]
        yield from (found[0] for found in passage.finditer(text, 0, end))


def _on_disk(passages: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> Tokens:
    passages = iter(passages)
    try:
        with tempfile.TemporaryFile() as file:
            while block := [*itertools.islice(passages, _PASSAGES_AT_ONCE)]:
                rows = tokenizer.encode_all(block, special_tokens=False)
                require_known(rows, tokenizer, vocab_size)
                file.write(np.fromiter(itertools.chain(*rows), np.int32).tobytes())
            file.flush()
            if not file.tell():
                raise InputError("the model's tokenizer finds no token in the text")
            return np.memmap(file, np.int32, "r")
    except OSError as error:
        raise InputError(
            f"cannot keep the text's tokens in {tempfile.gettempdir()}: {error.strerror}. "
            "TMPDIR chooses another folder"
        ) from None
