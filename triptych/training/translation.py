"""The task of an encoder and a decoder: sentence pairs, judged by BLEU."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from triptych.models.generation.request import check_settings
from triptych.models.generation.settings import GenerationSettings
from triptych.models.load import LoadedModel
from triptych.training.corpus import EncodedCorpus, encode_corpus, read_corpus
from triptych.training.packing import Packer
from triptych.training.recipe import Recipe
from triptych.training.result import TranslationScores
from triptych.training.snapshots import Snapshot
from triptych.training.subwords import END_ID, PAD_ID, START_ID, require_known, train_tokenizer
from triptych.training.toy import toy_corpora

_OWN_TOKENS = GenerationSettings(
    decoder_start_token_id=START_ID, eos_token_ids=(END_ID,), suppress_tokens=(PAD_ID, START_ID)
)
# A pretrained model keeps these. Its other settings, such as min_length, were for its old task.
_OF_THE_VOCABULARY = {
    *("decoder_start_token_id", "eos_token_ids", "forced_bos_token_id"),
    *("suppress_tokens", "bad_words_ids"),
}


class Pairs:
    """Source, target and the validation pair. Without files, the toy task's."""

    def __init__(self, files: list[str] | None) -> None:
        if files is None:
            self._training, self._validation = toy_corpora()
        else:
            src, tgt, val_src, val_tgt = map(Path, files)
            self._training, self._validation = read_corpus(src, tgt), read_corpus(val_src, val_tgt)
        self.name, self.digest = self._training.name, self._training.digest()

    def learn_subwords(self, recipe: Recipe) -> tokenizers.Tokenizer:
        text = self._training.without_empty_pairs().without_endless_pairs(_longest(recipe))
        return train_tokenizer(text.sources + text.targets, recipe.vocab_size)

    def task(self, run: Snapshot) -> "Translation":
        training = encode_corpus(self._training, run.tokenizer, _longest(run.recipe))
        validation = encode_corpus(self._validation, run.tokenizer, run.config.max_len)
        for pairs in (training, validation):
            require_known(pairs.sources, run.tokenizer, run.config.vocab_size("encoder"))
            require_known(pairs.targets, run.tokenizer, run.config.vocab_size("decoder"))
        return Translation(training, validation, run)


class Translation:
    smooths_validation = True  # so that the two losses can be compared

    def __init__(self, training: EncodedCorpus, validation: EncodedCorpus, run: Snapshot) -> None:
        recipe, tokens = run.recipe, run.pretrained.generation if run.pretrained else _OWN_TOKENS
        self.generation = GenerationSettings(
            num_beams=recipe.num_beams,
            length_penalty=recipe.length_penalty,
            max_new_tokens=min(2 * max(map(len, training.targets)), run.config.max_len - 1),
            **tokens.model_dump(include=_OF_THE_VOCABULARY),
        )
        check_settings(run.config, self.generation)
        start_id = self.generation.decoder_start_token_id or 0
        self.batches, held_out = (
            Packer(pairs.sources, pairs.targets, batch_tokens, start_id)
            for pairs, batch_tokens in [
                (training, recipe.batch_tokens),
                (validation, recipe.batch_tokens // recipe.micro_batches),
            ]
        )
        self.held_out, self._text = [*held_out.in_order()], validation.text
        self.counts: Mapping[str, Any] = {
            "training_pairs": training.counts,
            "validation_pairs": validation.counts,
        }

    def generate(self, model: LoadedModel) -> Iterator[str]:
        return (result.text for result in model.stream(self._text.sources))

    def score(self, loss: float, generated: list[str]) -> TranslationScores:
        bleu = corpus_bleu(generated, self._text.targets)
        example = {
            "source": self._text.sources[0],
            "translation": generated[0],
            "reference": self._text.targets[0],
        }
        return TranslationScores(loss, bleu.score, bleu.signature, example)


@dataclass(frozen=True)
class Bleu:
    score: float
    signature: str  # sacrebleu's record of how it was computed


def corpus_bleu(translations: list[str], references: list[str]) -> Bleu:
    """sacrebleu's default, on detokenised text."""
    from sacrebleu.metrics import BLEU  # here, because `show` and `report` import this file too

    metric = BLEU()
    return Bleu(metric.corpus_score(translations, [references]).score, str(metric.get_signature()))


def _longest(recipe: Recipe) -> int:
    return min(recipe.longest_sentence, recipe.config().max_len)
