import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.random import default_rng

import impl_numpy
from tests.configs import GENERATED, VARIANTS, for_each_implementation
from tests.support import TINY, compilations
from triptych import InputError, init_weights, load
from triptych.models.generation import beam_cache
from triptych.models.generation.beam_cache import BeamCache
from triptych.models.running.backends import get_backend
from triptych.models.running.batches import random_batch
from triptych.verify.agreement import relative_error


def make_model(backend, config, tuned):
    model = backend.build(config, init_weights(config))
    return backend.module().optimize(model) if tuned else model


@for_each_implementation([case for case in GENERATED if case[0].predicts_tokens])
def test_cached_beams_equal_the_full_pass_for_any_config(impl, config, sizes):
    """Prompts are padded on the left and beams share slots, so no index is a position."""
    backend, batch, random = get_backend(impl), random_batch(config, *sizes), default_rng(0)
    tgt, padding = batch.arguments["tgt"][:, ::-1].copy(), batch.tgt_padding[:, ::-1].copy()
    source = {
        name: batch.arguments[name] for name in ("src", "src_types") if name in batch.arguments
    }
    source |= {"src_padding": batch.src_padding} if source else {}
    weights = init_weights(config, dtype="float64")
    exact = impl_numpy.Transformer.from_weights(config, weights)
    with backend.running("float64"):
        model = backend.tune(backend.build(config, weights))
        cache, new = BeamCache(backend, model, len(tgt), 9, **source, beams=2), tgt.shape[1]
        for parents in (np.arange(len(tgt)).repeat(2), np.arange(2 * len(tgt)) ^ 1, None):
            positions = np.maximum(np.cumsum(~padding, axis=1) - 1, 0)
            logits = cache.step(*(x[:, -new:] for x in (tgt, positions, padding)))
            expected = exact(tgt=tgt, tgt_padding=padding, tgt_positions=positions, **source)
            assert relative_error(logits, expected[:, -1]) < 1e-11
            if parents is not None:
                cache.reorder(parents.reshape(-1, 2))
                source, new = {name: x[parents] for name, x in source.items()}, 1
                tgt = np.hstack([tgt[parents], random.integers(17, size=(len(parents), 1))])
                padding = np.pad(padding[parents], ((0, 0), (0, 1)))


@pytest.mark.parametrize("tuned", [False, True])
def test_the_cache_grows_and_reads_a_long_prompt_in_chunks(backend, tuned, monkeypatch):
    monkeypatch.setattr(beam_cache, "_FIRST_ROOM", 2)
    monkeypatch.setattr(beam_cache, "PROMPT_CHUNK", 7)
    config = TINY.replace(num_decoder_layers=1, positions="rotary", window=9)
    src, tgt = random_batch(config, 2, 7, 24, padded=False).arguments.values()
    exact = impl_numpy.Transformer.from_weights(config, init_weights(config, dtype="float64"))
    expected, positions = exact(src, tgt), np.tile(np.arange(24), (2, 1))
    cache = BeamCache(backend, make_model(backend, config, tuned), 2, 24, src, src == 0)
    for start, end in itertools.pairwise([0, 14, *range(15, 25)]):
        logits = cache.step(*(x[:, start:end] for x in (tgt, positions, tgt == 0)))
        assert relative_error(logits, expected[:, end - 1]) < 1e-5


def test_a_generous_limit_on_length_costs_no_memory():
    loaded = load(VARIANTS["decoder"].replace(max_len=10**6), "numpy")
    tracemalloc.start()
    loaded.generate_tokens([[4, 5]], max_length=10**6, num_beams=4, eos_token_id=[*range(41)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000  # a million slots for each beam would take 2.3 GB


def test_a_beam_sees_its_own_ancestors_and_no_other_beams(backend):
    config, random = VARIANTS["paper"], default_rng(0)
    batch = random_batch(config, 3, 7, 5)
    exact = impl_numpy.Transformer.from_weights(config, init_weights(config, dtype="float64"))
    src, tgt = batch.arguments["src"], random.integers(1, 9, (3, 2))
    model = make_model(backend, config, tuned=True)
    cache = BeamCache(backend, model, 3, 6, src, batch.src_padding, beams=2)
    cache.step(tgt, np.tile([0, 1], (3, 1)), tgt == 0)
    # The beams branch; swap and merge; lose the first input; stay as they are.
    for parents in (
        [[0, 0], [1, 1], [2, 2]],
        [[1, 0], [3, 3], [4, 5]],
        [[3, 2], [5, 5]],
        [[0, 1], [2, 3]],
    ):
        cache.reorder(np.array(parents))
        rows = np.ravel(parents)
        new = random.integers(1, 9, (len(rows), 1))
        src, tgt = src[rows], np.hstack([tgt[rows], new])
        logits = cache.step(new, np.full_like(new, tgt.shape[1] - 1), new == 0)
        assert relative_error(logits, exact(src, tgt)[:, -1]) < 1e-5


def test_running_past_the_cache_or_max_len_is_an_error(backend):
    model = make_model(backend, VARIANTS["decoder"], tuned=True)
    cache, ones = BeamCache(backend, model, 3, 2), np.ones((3, 1), int)
    with pytest.raises(InputError, match="max_len is 64"):
        cache.step(ones, ones * 64, ones == 0)
    cache.step(ones, ones - 1, ones == 0)
    cache.step(ones, ones, ones == 0)
    with pytest.raises(InputError, match="the cache holds 2 tokens"):
        cache.step(ones, ones + 1, ones == 0)


def test_jax_compiles_nothing_more_for_more_steps_or_a_similar_input():
    loaded, settings = load(TINY.replace(d_ff=13), "flax"), {"decoder_start_token_id": 1}
    with compilations() as first:
        loaded.generate_tokens([[4, 5, 6]], max_new_tokens=2, **settings)
    with compilations() as second:
        (tokens,) = loaded.generate_tokens([[7, 8, 9, 3]], max_new_tokens=16, **settings)
    assert len(tokens) == 16
    assert len(first) > 0 == len(second)
