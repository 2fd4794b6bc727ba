"""The settings that forbid, force or penalise a next token, in the order transformers has them."""

import numpy as np
from jaxtyping import Float

from triptych.models.generation.request import Request
from triptych.models.generation.settings import GenerationSettings

Scores = Float[np.ndarray, "vocab"]


def apply_rules(
    scores: Scores, tokens: list[int], request: Request, settings: GenerationSettings
) -> None:
    """Change, in place, the scores for the token that follows `tokens`."""
    if settings.repetition_penalty != 1:
        seen, penalty = scores[tokens], settings.repetition_penalty
        scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)

    banned = _repeating_an_ngram(tokens, settings.no_repeat_ngram_size)
    banned += _completing_a_bad_word(tokens, settings)
    if len(tokens) < request.min_length:
        banned += [token for token in settings.eos_token_ids if token < len(scores)]
    scores[banned] = -np.inf

    if len(tokens) == 1:
        _force(scores, settings.forced_bos_token_id)
    if len(tokens) == request.max_length - 1:
        _force(scores, settings.forced_eos_token_id)
    scores[list(settings.suppress_tokens)] = -np.inf


def log_softmax(scores: Scores) -> Scores:
    highest = scores.max()
    if highest == -np.inf:  # every token is banned
        return scores
    shifted = scores - highest
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _repeating_an_ngram(tokens: list[int], size: int) -> list[int]:
    starts = len(tokens) - size + 1
    if size == 0 or starts < 1:
        return []
    last = tokens[starts:]
    return [tokens[i + size - 1] for i in range(starts) if tokens[i : i + size - 1] == last]


def _completing_a_bad_word(tokens: list[int], settings: GenerationSettings) -> list[int]:
    return [
        last
        for *start, last in settings.bad_words_ids
        if (tokens[-len(start) :] == start if start else last not in settings.eos_token_ids)
    ]


def _force(scores: Scores, token: int | None) -> None:
    if token is not None:
        scores[:] = -np.inf
        scores[token] = 0
