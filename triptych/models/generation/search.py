"""Choosing the next tokens for one input. A search knows nothing of batches or frameworks."""

from abc import ABC, abstractmethod

import numpy as np
from jaxtyping import Float, Integer

from triptych.models.generation.request import Request
from triptych.models.generation.rules import Scores, apply_rules, log_softmax
from triptych.models.generation.settings import GenerationSettings
from triptych_specs.errors import InputError

Logits = Float[np.ndarray, "beams vocab"]

_NO_TOKEN = "no next token is possible: the settings ban them all, or the logits are not finite"


class Search(ABC):
    def __init__(self, request: Request, settings: GenerationSettings) -> None:
        self.request, self.settings = request, settings
        self.beams = [request.prompt]
        self.result: list[int] | None = None  # the new tokens, once the search is over

    @abstractmethod
    def advance(self, logits: Logits) -> list[int]:
        """Extend the beams by one token, and say which old beam each new one continues."""

    def _ends(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.settings.eos_token_ids or len(tokens) >= self.request.max_length


class Greedy(Search):
    def advance(self, logits: Logits) -> list[int]:
        scores = logits[0].copy()
        apply_rules(scores, self.beams[0], self.request, self.settings)
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise InputError(_NO_TOKEN)
        self.beams = [[*self.beams[0], self._choose(scores, best)]]
        if self._ends(self.beams[0]):
            self.result = self.beams[0][len(self.request.prompt) :]
        return [0]

    def _choose(self, scores: Scores, best: int) -> int:
        return best


class Sampling(Greedy):
    def __init__(self, request: Request, settings: GenerationSettings) -> None:
        super().__init__(request, settings)
        # Seeded by the input itself, so that its neighbours in the batch make no difference.
        seed = [settings.seed, request.repeat, request.size, *request.source, *request.prompt]
        self._random = np.random.default_rng(seed)

    def _choose(self, scores: Scores, best: int) -> int:
        settings = self.settings
        tokens = np.arange(len(scores))
        if settings.top_k or settings.top_p < 1:
            tokens = top(scores, settings.top_k or len(scores))
        odds = np.exp((scores[tokens].astype(np.float64) - scores[best]) / settings.temperature)
        if settings.top_p < 1:  # the fewest likeliest tokens that together reach top_p
            odds[np.cumsum(odds) - odds >= settings.top_p * odds.sum()] = 0
        return int(self._random.choice(tokens, p=odds / odds.sum()))


class BeamSearch(Search):
    """Keeps the `num_beams` likeliest open sequences, and the best `num_beams` ended ones."""

    def __init__(self, request: Request, settings: GenerationSettings) -> None:
        super().__init__(request, settings)
        self._log_probabilities = [0.0]
        self._ended: list[tuple[float, list[int]]] = []  # (score, tokens), best first

    def advance(self, logits: Logits) -> list[int]:
        width = self.settings.num_beams
        scores = np.concatenate([self._score(i, logits[i]) for i in range(len(self.beams))])
        # Enough candidates that `width` stay open even if every beam ends.
        candidates = top(scores, width * max(2, 1 + len(self.settings.eos_token_ids)))
        parents: list[int] = []
        beams: list[list[int]] = []
        log_probabilities = []
        for rank, index in enumerate(candidates.tolist()):
            parent, token = divmod(index, logits.shape[1])
            tokens, log_probability = [*self.beams[parent], token], float(scores[index])
            if self._ends(tokens):
                if rank < width:
                    self._ended.append((self._per_length(log_probability, len(tokens)), tokens))
            elif len(beams) < width:
                parents.append(parent)
                beams.append(tokens)
                log_probabilities.append(log_probability)
        self.beams, self._log_probabilities = beams, log_probabilities
        self._ended = sorted(self._ended, key=lambda ended: -ended[0])[:width]

        if not beams or self._cannot_improve():
            if not self._ended:
                raise InputError(_NO_TOKEN)
            self.result = self._ended[0][1][len(self.request.prompt) :]
        return parents

    def _score(self, beam: int, logits: Scores) -> Scores:
        settings = self.settings
        # Of the rules, only the penalty can tell logits from their log-probabilities.
        once_will_do = settings.renormalize_logits and settings.repetition_penalty == 1
        scores = logits.copy() if once_will_do else log_softmax(logits)
        apply_rules(scores, self.beams[beam], self.request, settings)
        if settings.renormalize_logits:
            scores = log_softmax(scores)
        scores += self._log_probabilities[beam]
        return scores

    def _per_length(self, log_probability: float, length: int) -> float:
        return log_probability / (length - len(self.request.prompt)) ** self.settings.length_penalty

    def _cannot_improve(self) -> bool:
        settings = self.settings
        if len(self._ended) < settings.num_beams:
            return False
        if settings.early_stopping is True:
            return True
        may_gain_by_length = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self.request.max_length if may_gain_by_length else len(self.beams[0])
        return self._per_length(self._log_probabilities[0], length) <= self._ended[-1][0]


def start_search(request: Request, settings: GenerationSettings) -> Search:
    if settings.do_sample:
        return Sampling(request, settings)
    return (BeamSearch if settings.num_beams > 1 else Greedy)(request, settings)


def top(scores: Scores, count: int) -> Integer[np.ndarray, "at_most_count"]:
    """Where the highest finite scores are, best first."""
    # The count-th highest of the blocks' maxima is a floor that few scores pass.
    maxima = np.sort(np.maximum.reduceat(scores, np.arange(0, len(scores), 1024)))
    floor = maxima[-count] if count <= len(maxima) else -np.inf
    passed = np.flatnonzero(scores >= max(floor, np.finfo(scores.dtype).min))
    return passed[np.argsort(-scores[passed], kind="stable")[:count]]
