"""Sentence pairs of unequal length through the base model, where much of the batch is padding."""

from functools import partial

import numpy as np

from benchmarks import lineups
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.forward import forward_workload
from triptych.benchmarking.models import Stored
from triptych.models.running.batches import make_batch
from triptych.models.sources import resolve

CONTESTANTS = lineups.FORWARD


def prepare(arena: Arena, options: Options) -> Start:
    count = 4 if options.quick else 32
    sources, translations = options.sentences.word_ids()
    model = Stored.of(resolve("base"), arena.scratch)
    batch = make_batch(model.config, {"encoder": sources[:count], "decoder": translations[:count]})
    padding = np.mean(np.hstack(list(batch.arguments.values())) == model.config.src_pad_id)
    title = f"base, {count} sentence pairs ({options.sentences.origin}), {padding:.0%} padding"

    return partial(arena.race, forward_workload("sentence_pairs", title, model, batch))


if __name__ == "__main__":
    main("sentence_pairs")
