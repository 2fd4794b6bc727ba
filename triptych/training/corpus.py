"""Sentence pairs: from two line-aligned files to the token ids that are trained on."""

import hashlib
import json
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from triptych.models.text.tokenization import Tokenizer
from triptych.system.textfiles import read_lines
from triptych_specs.errors import InputError

_CHARACTERS_PER_TOKEN = 1000  # far more than any line's mean
_LINES_AT_ONCE = 10_000  # the tokenizer's results are many times the size of their ids


@dataclass(frozen=True)
class Corpus:
    """Line n of `targets` translates line n of `sources`."""

    name: str
    sources: list[str]
    targets: list[str]

    def digest(self) -> str:
        """A fingerprint of the text, whatever files it came from."""
        return hashlib.sha256(json.dumps([self.sources, self.targets]).encode()).hexdigest()

    def where(self, keep: list[bool]) -> "Corpus":
        return Corpus(self.name, [*compress(self.sources, keep)], [*compress(self.targets, keep)])

    def without_empty_pairs(self) -> "Corpus":
        pairs = zip(self.sources, self.targets, strict=True)
        return self.where([bool(source.strip() and target.strip()) for source, target in pairs])

    def without_endless_pairs(self, longest: int) -> "Corpus":
        """Less those that are plainly over `longest` tokens, and would take minutes to prove so."""
        most, pairs = _CHARACTERS_PER_TOKEN * longest, zip(self.sources, self.targets, strict=True)
        return self.where([all(len(side.strip()) <= most for side in pair) for pair in pairs])


@dataclass(frozen=True)
class PairCounts:
    kept: int
    empty: int
    too_long: int

    def __str__(self) -> str:
        skipped = f"skipped: {self.empty:,} empty, {self.too_long:,} too long"
        advice = "; raise longest_sentence and max_len" if self.too_long > self.kept / 20 else ""
        return f"{self.kept:,} pairs ({skipped}{advice})"


@dataclass(frozen=True)
class EncodedCorpus:
    """The pairs that were kept, as text and as ids that end in the end token."""

    text: Corpus
    sources: list[list[int]]
    targets: list[list[int]]
    counts: PairCounts


def read_corpus(source: Path, target: Path) -> Corpus:
    sources, targets = list(read_lines(source)), list(read_lines(target))
    shorter, longer = sorted((sources, targets), key=len)
    if not any(map(str.strip, longer[len(shorter) :])):  # blank lines at the end of one file
        del longer[len(shorter) :]
    if len(sources) != len(targets):
        raise InputError(
            f"{source} has {len(sources)} lines but {target} has {len(targets)}: "
            "line n of one must translate line n of the other"
        )
    return Corpus(f"{source} and {target}", sources, targets)


def encode_corpus(corpus: Corpus, tokenizer: Tokenizer, longest: int) -> EncodedCorpus:
    """Tokenize, skipping the pairs that have an empty side or one of over `longest` tokens."""
    filled = corpus.without_empty_pairs()
    text = filled.without_endless_pairs(longest)
    sources, targets = (
        [
            ids
            for start in range(0, len(side), _LINES_AT_ONCE)
            for ids in tokenizer.encode_all(side[start : start + _LINES_AT_ONCE], is_target)
        ]
        for side, is_target in ((text.sources, False), (text.targets, True))
    )
    fits = [max(map(len, pair)) <= longest for pair in zip(sources, targets, strict=True)]
    empty = len(corpus.sources) - len(filled.sources)
    counts = PairCounts(sum(fits), empty, len(filled.sources) - sum(fits))
    if not counts.kept:
        raise InputError(
            f"{corpus.name} hold no usable pair: {counts.empty} are empty, and {counts.too_long} "
            f"have more than {longest} tokens"
        )
    return EncodedCorpus(
        text.where(fits), [*compress(sources, fits)], [*compress(targets, fits)], counts
    )
