"""Running many searches over one implementation's cache, in batches of similar length."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from triptych.models.generation.beam_cache import BeamCache
from triptych.models.generation.request import Request
from triptych.models.generation.search import start_search
from triptych.models.generation.settings import GenerationSettings
from triptych.models.running.backends import Backend
from triptych.models.running.batches import Ids, Padding, pad_rows
from triptych.models.running.interface import Model

TOKENS_PER_BATCH = 8192  # input tokens, padding included: bounds memory when inputs are long


def decode(
    backend: Backend,
    model: Model,
    requests: Sequence[Request],
    settings: GenerationSettings,
    watch: Callable[[list[int]], None] | None = None,
) -> list[list[int]]:
    """The new tokens for each request of one batch. `watch` sees a lone sequence as it grows."""
    # With LongRoPE, all of a sequence turns otherwise once it is longer than this.
    switch = model.config.original_len if model.config.rotates_by_length else math.inf
    if len(requests) > 1 and any(request.max_length > switch for request in requests):
        return [decode(backend, model, [request], settings)[0] for request in requests]

    tokens, positions, padding = _as_batch([request.prompt for request in requests])
    steps = max(request.max_length - len(request.prompt) for request in requests)
    sources = [request.source for request in requests]
    src, src_padding = pad_rows(sources) if sources[0] else (None, None)
    width = settings.num_beams
    capacity, length = tokens.shape[1] + steps - 1, tokens.shape[1]
    cache = BeamCache(
        backend, model, len(requests), capacity, src, src_padding, beams=width, prompt_length=length
    )

    searches = running = [start_search(request, settings) for request in requests]
    while True:
        logits = cache.step(tokens, positions, padding)
        logits = logits.reshape(len(running), -1, logits.shape[-1])
        parents, beams = [], []
        for index, search in enumerate(running):
            chosen = search.advance(logits[index])
            if search.result is None:
                # A search with fewer beams, after a forced token, fills its rows with repeats.
                parents.append(index * logits.shape[1] + np.resize(chosen, width))
                beams += [search.beams[beam % len(chosen)] for beam in range(width)]
        running = [search for search in running if search.result is None]
        if not running:
            return [search.result or [] for search in searches]
        if watch and len(requests) == width == 1:
            watch(beams[0][len(requests[0].prompt) :])
        if len(beams[0]) == switch + 1:
            tokens, positions, padding = _as_batch(beams)
            cache = BeamCache(backend, model, len(beams), capacity, prompt_length=len(beams[0]))
            continue
        cache.reorder(np.stack(parents))
        tokens = np.array([[beam[-1]] for beam in beams])
        positions = np.array([[len(beam) - 1] for beam in beams])
        padding = np.zeros_like(tokens, dtype=bool)


def batches_by_length(requests: dict[int, Request], batch_size: int) -> Iterator[list[int]]:
    """The requests' keys in batches of similar length, the batch with the first key first."""
    batches: list[list[int]] = []
    for key in sorted(requests, key=lambda key: requests[key].size):
        room = min(batch_size, TOKENS_PER_BATCH // requests[key].size)
        if not batches or len(batches[-1]) >= room:
            batches.append([])
        batches[-1].append(key)
    return iter(sorted(batches, key=min))


def _as_batch(rows: Sequence[Sequence[int]]) -> tuple[Ids, Ids, Padding]:
    """Tokens, positions and padding. That is on the left, so that every row ends in one column."""
    tokens, padding = pad_rows(rows, left=True)
    return tokens, np.maximum(np.cumsum(~padding, axis=1) - 1, 0), padding
