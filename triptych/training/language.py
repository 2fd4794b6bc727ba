"""The task of a decoder alone: the next token of one running text, judged in bits per byte."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from triptych.models.generation.settings import GenerationSettings
from triptych.models.load import LoadedModel
from triptych.training.recipe import Recipe
from triptych.training.result import LanguageScores
from triptych.training.snapshots import Snapshot
from triptych.training.subwords import END_ID, PAD_ID, START_ID, train_tokenizer
from triptych.training.text_corpus import TextCorpus, TextCounts
from triptych.training.windows import Windows

_PROMPT_TOKENS, _SAMPLE_TOKENS = 3, 60


class RunningText:
    def __init__(self, file: str, recipe: Recipe) -> None:
        self._corpus = TextCorpus(Path(file), recipe.validation_bytes)
        self.name, self.digest = file, self._corpus.digest

    def learn_subwords(self, recipe: Recipe) -> tokenizers.Tokenizer:
        return train_tokenizer(self._corpus.for_subwords(), recipe.vocab_size, sentences=False)

    def task(self, run: Snapshot) -> "LanguageModelling":
        return LanguageModelling(self._corpus, run)


class LanguageModelling:
    smooths_validation = False  # a smoothed loss is no number of bits

    def __init__(self, corpus: TextCorpus, run: Snapshot) -> None:
        recipe, self._tokenizer = run.recipe, run.tokenizer
        training, validation = corpus.encode(run.tokenizer, run.config.vocab_size("decoder"))
        word = run.tokenizer.encode("a")  # to see whether a text starts with a special token
        start_id = word.ids[0] if word.opening else None
        width = min(recipe.context_length, run.config.max_len, recipe.batch_tokens)
        self.batches = Windows(training, width, recipe.batch_tokens, start_id)
        held_out = Windows(validation, width, recipe.batch_tokens // recipe.micro_batches, start_id)
        self.held_out = [*held_out.in_order()]
        self._tokens_per_byte = len(validation) / corpus.validation_bytes
        self.counts: Mapping[str, Any] = {
            "training_text": TextCounts(corpus.training_bytes, len(training)),
            "validation_text": TextCounts(corpus.validation_bytes, len(validation)),
        }

        self._sampling = GenerationSettings(
            do_sample=True,
            temperature=0.8,
            top_k=40,
            max_new_tokens=max(min(_SAMPLE_TOKENS, width // 2), 1),
            suppress_tokens=() if run.pretrained else (PAD_ID, START_ID, END_ID),
        )
        self.generation = run.pretrained.generation if run.pretrained else self._sampling
        prompt = word.ids[: word.opening] + validation[:_PROMPT_TOKENS].tolist()
        self._prompt = prompt[: max(width // 2, 1)]

    def generate(self, model: LoadedModel) -> Iterator[str]:
        """A sample that starts as the held-out text does."""
        model.settings = self._sampling
        [tokens] = model.generate_tokens([self._prompt])
        yield self._tokenizer.decode(self._prompt + tokens)

    def score(self, loss: float, generated: list[str]) -> LanguageScores:
        return LanguageScores(loss, loss / math.log(2) * self._tokens_per_byte, generated[0])
