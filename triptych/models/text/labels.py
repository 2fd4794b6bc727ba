"""From a task head's logits to the labels of a text, and to spans of it."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from jaxtyping import Float
from scipy.special import expit, softmax

from triptych.models.text.tokenization import Encoding
from triptych_specs.errors import InputError

LONGEST_ANSWER = 30  # tokens


@dataclass(frozen=True)
class Span:
    """`text` lies from `start` to `end` in the whole text or, of a pair, in the second."""

    text: str
    label: str
    score: float
    start: int
    end: int


def label_scores(
    logits: Float[np.ndarray, " labels"], labels: Sequence[str], problem: object
) -> dict[str, float]:
    """The best first. `problem` is transformers' `problem_type`."""
    scores = logits.astype(float)
    if problem != "regression":
        are_separate = len(labels) == 1 or problem == "multi_label_classification"
        scores = expit(scores) if are_separate else softmax(scores)
    result: dict[str, float] = {}
    for index in np.argsort(-scores, stable=True):
        result.setdefault(labels[index], float(scores[index]))
    return result


def labelled_spans(
    labels: Sequence[str], logits: Float[np.ndarray, "len labels"], encoding: Encoding, text: str
) -> list[Span]:
    """A word has its first token's label. "B-" starts a span, "I-" goes on, and "O" is in none."""
    spans: list[tuple[str, list[float], int, int]] = []
    is_open = False
    for index, (start, end) in _places(encoding).items():
        scores = softmax(logits[index].astype(float))
        tag, label = re.split(
            r"(?<=^[BIESLU])-|^(?![BIESLU]-)", labels[scores.argmax()], maxsplit=1
        )
        if spans and _is_inside_word(text, start, spans[-1][3]):
            spans[-1] = (*spans[-1][:3], end)
            continue
        if is_open and label == spans[-1][0] and tag not in ("B", "S", "U"):
            spans[-1] = (label, [*spans[-1][1], scores.max()], spans[-1][2], end)
        else:
            spans.append((label, [scores.max()], start, end))
        is_open = tag not in ("E", "L", "S", "U")
    return [_span(text, x, fmean(scores), *ends) for x, scores, *ends in spans if x != "O"]


def best_answer(logits: Float[np.ndarray, "len 2"], encoding: Encoding, text: str) -> list[Span]:
    """The span whose start and end are together the most probable; none in an empty text."""
    places = _places(encoding)
    if not places:
        return []
    starts, ends = softmax(logits[list(places)].astype(float), axis=0).T
    scores = np.tril(np.triu(np.outer(starts, ends)), LONGEST_ANSWER - 1)
    first, last = np.unravel_index(scores.argmax(), scores.shape)
    offsets = list(places.values())
    return [_span(text, "answer", scores.max(), offsets[first][0], offsets[last][1])]


def _places(encoding: Encoding) -> dict[int, tuple[int, int]]:
    """The tokens of the last text, each with where it lies in that text."""
    if (details := encoding.details) is None:
        raise InputError("this tokenizer cannot say where in a text its tokens lie")
    tokens = enumerate(zip(details.sequence_ids, details.offsets, strict=True))
    last = details.n_sequences - 1
    return {index: (start, end) for index, (x, (start, end)) in tokens if x == last and start < end}


def _is_inside_word(text: str, start: int, previous_end: int) -> bool:
    """Scripts that are written without spaces have wide characters, each of which is a word."""
    joint = text[start - 1 : start + 1]
    is_joined = joint.isalnum() and unicodedata.east_asian_width(joint[-1]) != "W"
    return start < previous_end or (start == previous_end and is_joined)


def _span(text: str, label: str, score: float, start: int, end: int) -> Span:
    start = end - len(text[start:end].lstrip())  # a token may hold the space before it
    return Span(text[start:end], label, float(score), start, end)
