"""Recording follows ordinary code in each framework, and leaves the process as it was."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

from tests.support import TINY
from triptych import capture, diff, load
from triptych.verify.recording.jax_on_host import on_host

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 16), np.float32)
W = RANDOM.standard_normal((16, 16), np.float32) / 4


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x.argmax(-1),
        lambda x: np.argmin(x, axis=0, keepdims=True),
        lambda x: x.argsort()[:, -1],
        lambda x: np.argpartition(x, 3)[:, 3],
        lambda x: (x > 0).nonzero()[1],
    ],
)
def test_numpy_is_followed_through_indices(pick):
    def port(x):
        rows = W[pick(x @ W) % 16]
        slip = rows * rows
        return np.tanh(slip)

    result = diff(lambda x: np.tanh(W[pick(x @ W) % 16] * 2), port, X)
    assert result.first.port.source == "slip = rows * rows"


def test_a_single_index_in_numpy_gets_a_verdict():
    assert diff(lambda x: W[x[0].argmax()], lambda x: W[np.argmax(x[0])], X).ok
    assert not diff(lambda x: W[x[0].argmax()], lambda x: W[x[0].argmin()], X).ok


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_an_infinite_logit_that_both_sides_have_hides_nothing(infinity):
    def banning(gain):
        return lambda x: (x @ torch.tensor(W) * gain).index_fill(1, torch.tensor(0), infinity)

    assert diff(banning(1), banning(1), X).ok
    assert not diff(banning(1), banning(1.01), X).ok


def test_code_that_runs_only_under_jit_is_recorded():
    bump = jax.jit(lambda table, x: table.at[0].add(x[0]))
    recorded = capture(lambda x: bump(W, x), X, framework="jax")
    assert recorded.values and not recorded.unrecorded


@pytest.mark.slow
def test_our_own_flax_model_is_recorded():
    ids = np.array([[3, 4, 5, 6]])
    result = diff(*(load(TINY, impl, optimize=False) for impl in ("numpy", "flax")), ids, ids)
    assert result.ok and not any("alone" in note for note in result.notes)


def test_diffs_in_threads_each_get_their_own_answer():
    def run(number):
        tanh, weight = [(np.tanh, W), (jnp.tanh, jnp.asarray(W))][number % 2]
        result = diff(lambda x: np.tanh(x @ W), lambda x: tanh(x @ weight * (1 + number // 4)), X)
        return result.ok, bool(result.first)

    before = np.zeros, jax._src.core.EvalTrace.process_primitive
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [(True, False)] * 4 + [(False, True)] * 4
    assert before == (np.zeros, jax._src.core.EvalTrace.process_primitive)


@pytest.mark.parametrize("slots", [4, 7])
def test_the_spare_slots_of_a_cache_are_not_blamed(slots):
    def attention(x, slots, axis):
        x = x.reshape(4, 4, 4)
        keys = torch.nn.functional.pad(x @ torch.tensor(W[:4, :4]), (0, 0, 0, slots - 4))
        scores = (x @ keys.mT).masked_fill(torch.ones(4, slots).triu(1).bool(), -1e30)
        weights = scores.softmax(axis)
        return weights @ keys

    result = diff(lambda x: attention(x, 4, -1), lambda x: attention(x, slots, 0), X)
    assert "weights" in result.first.port.source


def test_jax_on_the_host_gives_what_xla_gives():
    def everything(x, ids):
        positive, cube = jnp.abs(x) + 0.1, x.reshape(4, 2, 8)
        unary = (jnp.cos, jnp.exp, jnp.floor, jnp.sign, jnp.sin, jnp.square, jnp.tanh, lax.erf)
        return [
            [f(x) for f in (*unary, lax.erfc, lax.logistic, lax.stop_gradient, jax.nn.softmax)],
            [f(positive) for f in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt)],
            [positive**x, x**3, positive**-2, -x / 3, x % 0.7, x.clip(-1, 1), x.astype(int)],
            [ids // 3, ids % 3, lax.div(ids, 3), ids / 2, ids & 5, ids | 2, ~ids, ids * 0.5],
            [x < 0, ids <= 2, ids > 2, ids >= 2, ids == 2, ~(ids != 2), jnp.where(x > 0, x, -1)],
            [jnp.einsum("abc,dbc->bda", cube, cube[1:]), x.T @ x, x[::2, 1:9:3], x[1], x.max(0)],
            [jnp.tri(3, 5), lax.reshape(x, (2, 32), (1, 0)), jnp.hstack(jnp.split(x, [3, 5], 1))],
            [lax.dynamic_slice(x, (i, i), (2, 3)) for i in (ids[0], ids[-1])],
            [lax.dynamic_update_slice(x, x[:2, :3], (ids[-1], 1)), x[ids], jnp.asarray(2.0) * 3],
        ]

    inputs = jnp.asarray(X), jnp.array([-40, -4, 2, 9])
    with on_host():
        actual = jax.tree.leaves(everything(*inputs))
    for ours, theirs in zip(actual, jax.tree.leaves(jax.jit(everything)(*inputs)), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
