"""What a report runs besides `compare`: the caches, and a pass that keeps attention's weights."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from triptych.comparing import Comparison
from triptych.generation.beam_cache import BeamCache
from triptych.loading.sources import Source
from triptych.output.terminal import Progress
from triptych.running.agreement import step_error
from triptych.running.backends import IMPLEMENTATIONS, Backend, device_for, get_backend
from triptych.running.batches import Batch
from triptych_specs.weights import Weight

CACHED_TOKENS = 32  # each takes a pass through the decoder in each implementation

Logits = Float[np.ndarray, "batch tokens vocab"]


@dataclass(frozen=True)
class Measurements:
    attention: dict[str, Float[np.ndarray, "heads queries keys"]]  # of the first row, by step
    cache_errors: dict[str, float]  # empty without a decoder
    cached_tokens: int


def input_sizes(comparison: Comparison) -> tuple[int, int, int]:
    """The batch size and both lengths. A model with one stack has the same length twice."""
    shapes = list(comparison.input_shapes.values())
    return shapes[0][0], shapes[0][1], shapes[-1][1]


def measure(
    source: Source, batch: Batch, dtype: str, seed: int, device: str, progress: Progress
) -> Measurements:
    progress("Tracing attention")
    attention, expected = _reference(source, batch, seed)
    if batch.tgt_padding is None:
        return Measurements(attention, {}, 0)

    weights, errors = source.weights(dtype, seed), {}
    padding = batch.tgt_padding[:, :CACHED_TOKENS]
    for impl in IMPLEMENTATIONS:
        backend = get_backend(impl, device_for(impl, device))
        progress(f"Decoding with {backend.label}'s cache")
        with backend.running(dtype):
            logits = _decode(backend, source, weights, batch, padding.shape[1])
        errors[impl] = step_error("output", logits, expected, None, padding)
        gc.collect()  # so that only one model is held at a time
    return Measurements(attention, errors, padding.shape[1])


def _reference(source: Source, batch: Batch, seed: int) -> tuple[dict[str, np.ndarray], Logits]:
    """One whole pass of NumPy in float64, which uses no cache."""
    arguments = dict(batch.arguments)
    if source.config.has_decoder:
        arguments.pop("src_types", None)  # a cache takes none
    model = get_backend("numpy").build(source.config, source.weights("float64", seed))
    trace = model.trace(**arguments)
    attention = {step: value[0] for step, value in trace.items() if step.endswith(".weights")}
    return attention, trace["output"][:, :CACHED_TOKENS].copy()


def _decode(
    backend: Backend, source: Source, weights: Mapping[str, Weight], batch: Batch, count: int
) -> Logits:
    """The logits after each of the target's first tokens, read one at a time."""
    assert batch.tgt_padding is not None
    tgt, model = batch.arguments["tgt"], backend.build(source.config, weights)
    cache = BeamCache(
        backend, model, len(tgt), count, batch.arguments.get("src"), batch.src_padding
    )
    steps = [
        cache.step(tgt[:, [t]], np.full((len(tgt), 1), t), batch.tgt_padding[:, [t]])
        for t in range(count)
    ]
    return np.stack(steps, axis=1)
