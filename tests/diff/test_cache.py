"""`check_cache` passes a right cache, and finds where and why a wrong one goes wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from triptych import InputError, check_cache

RANDOM = np.random.default_rng(0)
TABLE, PLACES = RANDOM.standard_normal((2, 20, 8)).astype(np.float32)
LAYERS = RANDOM.standard_normal((2, 3, 8, 8)).astype(np.float32) / 3
IDS = RANDOM.integers(20, size=(2, 10))


def stepping(fault=None):
    room = 7 if fault == "overflow" else 12

    def step(ids, cache):
        start, keys, values = cache or (0, *np.zeros((2, 2, len(ids), room, 8), np.float32))
        new = np.arange(ids.shape[1])
        x = TABLE[ids] + PLACES[new + (0 if fault == "positions" else start)]
        slots = np.arange(room)
        visible = slots <= new[:, None] + (0 if fault == "future-mask" else start)
        visible |= (slots >= start + len(new)) & (fault == "unwritten-slots")
        for number, (query, key, value) in enumerate(LAYERS):
            at = np.minimum(start + new, room - 1)
            keys[number][:, at], values[number][:, at] = x @ key, x @ value
            scores = x @ query @ keys[number].swapaxes(1, 2)
            scores = np.where(visible, scores, -np.inf)
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            x = x + shares / shares.sum(-1, keepdims=True) @ values[number]
        return x @ TABLE.T, (start + len(new), keys, values)

    return step


def full(ids):
    length = ids.shape[1]
    x = TABLE[ids] + PLACES[:length]
    for query, key, value in LAYERS:
        scores = x @ query @ (x @ key).swapaxes(1, 2)
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        x = x + shares / shares.sum(-1, keepdims=True) @ (x @ value)
    return x @ TABLE.T


def test_a_right_cache_passes_even_if_it_gives_the_last_logits_alone():
    def last_only(ids, cache):
        logits, cache = stepping()(ids, cache)
        return logits[:, -1], cache

    for step in (stepping(), last_only):
        result = check_cache(full, step, IDS, framework="numpy")
        assert (result.ok, result.first_position, len(result.trials)) == (True, None, 11)


@pytest.mark.parametrize(
    ("fault", "position", "line"),
    [
        ("positions", 1, "PLACES["),
        ("future-mask", 1, "np.where(visible"),
        ("unwritten-slots", 0, "np.where(visible"),
        ("overflow", 7, ""),
    ],
)
def test_a_wrong_cache_gets_its_position_its_cause_and_its_line(fault, position, line):
    result = check_cache(full, stepping(fault), IDS, framework="numpy")
    assert (result.ok, result.first_position) == (False, position)
    assert [cause.id for cause in result.causes] == [fault]
    assert line in result.first.port.source and line[:8] in result.first.original.source
    assert repr(result).startswith("The cache does not agree")


def test_no_cause_is_named_without_evidence():
    def step(ids, cache):
        logits, new = stepping()(ids, cache)
        return logits * (1.1 if cache else 1), new

    result = check_cache(full, step, IDS)
    assert (result.first_position, result.causes) == (1, ())


def test_a_step_that_returns_no_cache_is_refused():
    with pytest.raises(InputError, match=r"\(logits, cache\)"):
        check_cache(full, lambda ids, cache: full(ids), IDS)


@pytest.mark.parametrize("size", [2, 4, 5, 8, 9])
def test_a_cache_that_is_wrong_for_one_size_of_later_chunk_fails(size):
    def step(ids, cache):
        seen = ids if cache is None else np.hstack([cache, ids])
        is_wrong = cache is not None and ids.shape[1] == size
        return full(ids if is_wrong else seen)[:, -ids.shape[1] :], seen

    assert not check_cache(full, step, IDS, framework="numpy").ok


@pytest.mark.parametrize(
    ("model", "ids", "message"),
    [
        (full, np.full((1, 8), 3), "could not show a fault"),
        (full, IDS[:, :2], "could not show a fault"),
        (lambda ids: TABLE[ids], IDS, "do not depend on the earlier ids"),
        (lambda ids: full(ids) * 0, IDS, "do not depend on the earlier ids"),
        (lambda ids: full(ids) * np.nan, IDS, "NaN"),
    ],
)
def test_what_could_not_show_a_fault_is_no_pass(model, ids, message):
    def step(new, cache):
        seen = new if cache is None else np.hstack([cache, new])
        return model(seen)[:, -new.shape[1] :], seen

    with pytest.raises(InputError, match=message):
        check_cache(model, step, ids, framework="numpy")


def test_a_position_that_jit_froze_is_found_and_next_to_nothing_is_compiled():
    table, places, start, compilations = jnp.asarray(TABLE), jnp.asarray(PLACES), [0], []

    def forward(ids, total):
        x = table[ids] * places[start[0] : start[0] + ids.shape[1]]
        sums = total + jnp.tri(ids.shape[1]) @ x
        return jnp.tanh(sums) @ table.T, sums[:, -1:]

    def check(forward):
        def step(ids, cache):
            start[0], total = cache or (0, jnp.zeros((2, 1, 8)))
            logits, total = forward(ids, total)
            return logits, (start[0] + ids.shape[1], total)

        return check_cache(lambda ids: step(ids, None)[0], step, IDS, framework="jax")

    def note(event, *_, **__):
        compilations.append("backend_compile" in event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        assert check(forward).ok
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert 0 < sum(compilations) <= 12  # the lookup, once for each number of ids
    assert check(jax.jit(forward)).first_position == 1


@pytest.mark.slow
def test_the_cache_that_nnx_keeps_in_its_variables_passes():
    attention = nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))

    def step(ids, cache):
        if cache is None:
            attention.init_cache((2, 10, 8))
        tokens = (jnp.asarray(TABLE)[column][:, None] for column in ids.T)
        return jnp.hstack([attention(x, decode=True) for x in tokens]), attention

    def whole(ids):
        return attention(jnp.asarray(TABLE)[ids], mask=nnx.make_causal_mask(ids), decode=False)

    assert check_cache(whole, step, IDS).ok
