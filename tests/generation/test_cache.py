import jax
import numpy as np
import pytest

import impl_numpy
from tests.configs import VARIANTS
from tests.support import TINY
from triptych import InputError, init_weights, load
from triptych.running.agreement import relative_error
from triptych.running.batches import random_batch


def make_model(backend, config, tuned):
    model = backend.build(config, init_weights(config))
    return backend.module().optimize(model) if tuned else model


@pytest.mark.parametrize(
    ("variant", "tuned"), [("paper", False), ("paper", True), ("decoder", True)]
)
def test_a_cached_step_equals_the_full_forward_pass_at_every_position(backend, variant, tuned):
    config = VARIANTS[variant]
    batch = random_batch(config, 3, 7, 5)
    tgt, padding = batch.arguments["tgt"][:, ::-1].copy(), batch.tgt_padding[:, ::-1].copy()
    positions = np.maximum(np.cumsum(~padding, axis=1) - 1, 0)
    source = (batch.arguments["src"], batch.src_padding) if config.has_encoder else ()
    exact = impl_numpy.Transformer.from_weights(config, init_weights(config, dtype="float64"))
    expected = exact(*source[:1], tgt=tgt, tgt_padding=padding, tgt_positions=positions)

    model = make_model(backend, config, tuned)
    for chunks in ([(i, i + 1) for i in range(5)], [(0, 3), (3, 4), (4, 5)]):
        cache = backend.module("cache").Cache(model, 3, 5, *source)
        for start, end in chunks:
            logits = cache.step(*(x[:, start:end] for x in (tgt, positions, padding)))
            assert relative_error(logits, expected[:, end - 1]) < 1e-5


def test_a_beam_sees_its_own_ancestors_and_no_other_beams(backend):
    config, random = VARIANTS["paper"], np.random.default_rng(0)
    batch = random_batch(config, 3, 7, 5)
    exact = impl_numpy.Transformer.from_weights(config, init_weights(config, dtype="float64"))
    src, tgt = batch.arguments["src"], random.integers(1, 9, (3, 2))
    model = make_model(backend, config, tuned=True)
    cache = backend.module("cache").Cache(model, 3, 6, src, batch.src_padding, beams=2)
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
    cache, ones = backend.module("cache").Cache(model, 3, 2), np.ones((3, 1), int)
    with pytest.raises(InputError, match="max_len is 64"):
        cache.step(ones, ones * 64, ones == 0)
    cache.step(ones, ones - 1, ones == 0)
    cache.step(ones, ones, ones == 0)
    with pytest.raises(InputError, match="the cache holds 2 tokens"):
        cache.step(ones, ones + 1, ones == 0)


def test_jax_compiles_nothing_more_for_more_steps_or_a_similar_input():
    compilations = []

    def listen(event, duration, **_):
        compilations.extend([event] if event.endswith("backend_compile_duration") else [])

    loaded, settings = load(TINY.replace(d_ff=13), "flax"), {"decoder_start_token_id": 1}
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        loaded.generate_tokens([[4, 5, 6]], max_new_tokens=2, **settings)
        first = len(compilations)
        (tokens,) = loaded.generate_tokens([[7, 8, 9, 3]], max_new_tokens=16, **settings)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(tokens) == 16
    assert len(compilations) == first > 0
