"""Training the model of the Multi30k recipe, on random sentences of that corpus's lengths."""

from pathlib import Path

import numpy as np

from triptych.benchmarking.contest import Workload
from triptych.benchmarking.models import Stored
from triptych.benchmarking.training import Training, training_workload
from triptych.models.sources import resolve
from triptych.training.packing import Packer, assemble
from triptych.training.recipe import Recipe, make_recipe
from triptych.training.subwords import END_ID, START_ID
from triptych_specs.training import PackedBatch

Pair = tuple[list[int], list[int]]

# Of the logarithms of Multi30k's German and English lengths, in the recipe's subwords.
_MEAN, _COVARIANCE = (2.81, 2.76), ((0.117, 0.091), (0.091, 0.095))
_CORPUS_SIZE = 29_000
_FILLED = 0.94  # of `batch_tokens`: what packing fills in so small a sample, for equal steps


def multi30k_workload(scratch: Path, steps: int) -> Workload:
    recipe = make_recipe("multi30k-2017", None, {})  # stock layers have no modern parts
    model = Stored.of(resolve(recipe.config()), scratch)
    task = training_task(model, recipe, steps)
    pairs = sum(len(batch.labels) for batch in task.padded)
    title = f"the multi30k-2017 recipe's model, training on {pairs:,} sentence pairs"
    return training_workload(title, task)


def training_task(model: Stored, recipe: Recipe, count: int) -> Training:
    """An even sample of `count` padded batches, and the same pairs packed as `train` packs them.

    The padded ones are cut from a whole sorted corpus, so that they have as little padding as
    batching by length can give.
    """
    groups = _by_length(_random_corpus(recipe), int(_FILLED * recipe.batch_tokens))
    sample = [groups[(2 * n + 1) * len(groups) // (2 * count)] for n in range(count)]
    pairs = [pair for group in sample for pair in group]
    order = np.random.default_rng(0).permutation(len(pairs))
    sources, translations = zip(*(pairs[index] for index in order), strict=True)
    packer = Packer(sources, translations, recipe.batch_tokens, START_ID)
    return Training(model, [*map(_padded, sample)], [*packer.in_order()])


def _random_corpus(recipe: Recipe) -> list[Pair]:
    """To the time of a step, only the lengths matter."""
    random = np.random.default_rng(0)
    lengths = (
        np.exp(random.multivariate_normal(_MEAN, _COVARIANCE, _CORPUS_SIZE)).round().astype(int)
    )

    def sentence(length: int) -> list[int]:
        return random.integers(END_ID + 1, recipe.vocab_size, length).tolist()

    return [(sentence(s), sentence(t)) for s, t in lengths if max(s, t) <= recipe.longest_sentence]


def _by_length(pairs: list[Pair], batch_tokens: int) -> list[list[Pair]]:
    """Batches of up to `batch_tokens` target tokens, of pairs that are alike in length."""
    groups: list[list[Pair]] = [[]]
    tokens = 0
    for pair in sorted(pairs, key=lambda pair: (len(pair[1]), len(pair[0]))):
        if tokens + len(pair[1]) > batch_tokens:
            groups.append([])
            tokens = 0
        groups[-1].append(pair)
        tokens += len(pair[1])
    return groups


def _padded(pairs: list[Pair]) -> PackedBatch:
    src_width, tgt_width = (max(map(len, side)) for side in zip(*pairs, strict=True))
    return assemble([[pair] for pair in pairs], src_width, tgt_width, START_ID)
