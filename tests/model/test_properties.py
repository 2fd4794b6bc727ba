"""What must be true of a Transformer, in each implementation."""

import math

import numpy as np
import pytest

from tests.support import TINY
from triptych import init_weights
from triptych.verify.agreement import relative_error

SRC = np.array([[4, 9, 2, 7, 5, 3, 8], [6, 1, 8, 2, 9, 0, 0], [3, 5, 7, 0, 0, 0, 0]])
TGT = np.array([[1, 7, 4, 9, 2], [1, 3, 8, 0, 0], [1, 6, 0, 0, 0]])
WEIGHTS = init_weights(TINY)
F, T = False, True


@pytest.fixture
def run(backend):
    def run(src=SRC, tgt=TGT, config=TINY, method="__call__", **keywords):
        call = getattr(backend.build(config, WEIGHTS), method)
        result = call(**backend.arrays({"src": src, "tgt": tgt, **keywords}))
        if method == "trace":
            return {step: backend.numpy(value) for step, value in result.items()}
        return backend.numpy(result)

    return run


def test_the_masks(backend):
    impl, ids = backend.module(), backend.array(np.array([[1, 2, 3, 0, 0]]))
    assert impl.create_padding_mask(ids).tolist() == [[[[F, F, F, T, T]]]]
    assert impl.create_padding_mask(ids, None).tolist() == [[[[F, F, F, F, F]]]]
    assert impl.create_future_mask(3).tolist() == [[[[F, T, T], [F, F, T], [F, F, F]]]]
    src_mask, tgt_mask = impl.create_masks(ids, ids[:, :3], src_pad_id=3, tgt_pad_id=2)
    assert src_mask.tolist() == [[[[F, F, T, F, F]]]]
    assert tgt_mask.tolist() == [[[[F, T, T], [F, T, T], [F, T, F]]]]
    assert backend.numpy(tgt_mask).dtype == bool


def test_a_later_target_token_cannot_change_an_earlier_logit(run):
    changed = TGT.copy()
    changed[0, 3] = 20
    before, after = run(), run(tgt=changed)
    assert np.array_equal(before[:, :3], after[:, :3])
    assert relative_error(after[0, 4], before[0, 4]) > 1e-3


def test_a_row_is_the_same_alone_and_unpadded_as_in_a_padded_batch(run):
    assert relative_error(run()[1:2, :3], run(SRC[1:2, :5], TGT[1:2, :3])) < 1e-5


def test_the_configs_pad_ids_are_the_ones_that_are_hidden(run):
    config = TINY.replace(src_pad_id=30, tgt_pad_id=31)
    output = run(np.where(SRC, SRC, 30), np.where(TGT, TGT, 31), config)
    assert np.array_equal(output[TGT > 0], run()[TGT > 0])
    assert relative_error(run(config=config)[1, :3], run()[1, :3]) > 1e-3


def test_padding_that_is_spelled_out_takes_the_place_of_the_pad_id(run):
    other_ids = run(np.where(SRC, SRC, 30), src_padding=SRC == 0, tgt_padding=TGT == 0)
    assert np.array_equal(other_ids, run())
    nothing_hidden = run(src_padding=SRC < 0, tgt_padding=TGT < 0)
    assert np.array_equal(
        nothing_hidden, run(config=TINY.replace(src_pad_id=None, tgt_pad_id=None))
    )


def test_a_left_padded_target_with_its_own_positions_equals_a_right_padded_one(run):
    left = np.array([[1, 7, 4, 9, 2], [0, 0, 1, 3, 8], [0, 0, 0, 1, 6]])
    positions = np.maximum(np.cumsum(left > 0, axis=1) - 1, 0)
    output = run(tgt=left, tgt_positions=positions)
    assert np.isfinite(output).all()
    assert relative_error(output[left > 0], run()[TGT > 0]) < 1e-5


def test_a_query_with_no_visible_key_attends_to_nothing(run):
    trace = run(SRC * [[1], [1], [0]], method="trace")
    assert all(np.isfinite(value).all() for value in trace.values())
    weights = trace["decoder.layers.1.cross_attention.weights"]
    assert not weights[2].any()
    assert not weights[1, :, :, 5:].any()
    np.testing.assert_allclose(weights[:2].sum(axis=-1), 1, rtol=1e-6)


@pytest.mark.parametrize("level", [-2e5, -2e10])
def test_very_low_visible_scores_still_leave_hidden_keys_at_zero(backend, level):
    scores = np.array([[[[level, level, 0, 5]]]], dtype=np.float32)
    mask = np.array([[[[F, F, T, T]]]])
    softmax = backend.module().attention.masked_softmax
    assert softmax(backend.array(scores), backend.array(mask)).tolist() == [[[[0.5, 0.5, 0, 0]]]]


def test_rows_with_a_mean_of_1000_normalise(backend):
    x = (1000 + np.random.default_rng(0).standard_normal((3, 7, 24))).astype(np.float32)
    name, exact = "encoder.layers.0.feed_forward_norm", x.astype(np.float64)
    exact = (exact - exact.mean(-1, keepdims=True)) / np.sqrt(exact.var(-1, keepdims=True) + 1e-5)
    exact = exact * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]
    norm = backend.build(TINY, WEIGHTS).encoder.layers[0].feed_forward_norm
    # Against the largest value of all, since float32 holds a row's mean to about 1e-4 at best.
    assert abs(backend.numpy(norm(backend.array(x))) - exact).max() < 1e-4 * abs(exact).max()


def test_the_embedding_is_the_papers_formula_even_at_position_1000(backend):
    model = backend.build(TINY.replace(max_len=1024), WEIGHTS)
    ids, positions = backend.array(np.array([[5]])), backend.array(np.array([[1000]]))
    angles = [1000 / 10000 ** (2 * i / 24) for i in range(12)]
    waves = [wave(angle) for angle in angles for wave in (math.sin, math.cos)]
    expected = WEIGHTS["encoder.embedding.tokens.weight"][5] * math.sqrt(24) + np.array(waves)
    actual = backend.numpy(model.encoder.embedding(ids, positions))[0, 0]
    assert relative_error(actual, expected) < 2e-7


def test_the_two_halves_make_the_whole(backend, run):
    model, src, tgt = backend.build(TINY, WEIGHTS), backend.array(SRC), backend.array(TGT)
    logits = model.decode(tgt, model.encode(src), backend.module().create_padding_mask(src))
    assert np.array_equal(backend.numpy(logits), run())
