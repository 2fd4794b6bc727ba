"""`check` says "agrees" of no more than it tried."""

import numpy as np
import pytest

import impl_numpy
import triptych
from tests.support import ROOT, TINY, run_cli

DECODER = TINY.replace(num_encoder_layers=0, num_decoder_layers=1)


def ours(config, weights, src, tgt):
    return impl_numpy.Transformer.from_weights(config, weights)(src, tgt)


@pytest.mark.parametrize(
    ("exercise", "settings"),
    [
        ("with_my_rotation", []),
        ("with_my_rotation", ["positions=rotary_halves", "window=1"]),
        ("with_my_attention", ["attention_scale=1"]),
        ("with_my_mask", ["max_len=1"]),
    ],
)
def test_an_exercise_refuses_a_model_that_would_hide_its_mistake(exercise, settings):
    options = [word for setting in settings for word in ("--set", setting)]
    run = run_cli("check", f"{ROOT}/examples/exercises.py:{exercise}", *options)
    run.assert_refused("this exercise is marked with")


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    "where",
    [np.s_[..., 3], np.s_[0, 0, 3], np.s_[:, 40:], np.s_[...]],
    ids=["a column", "one logit", "late positions", "everywhere"],
)
def test_a_logit_that_is_not_finite_fails(where, value):
    def forward(config, weights, src, tgt):
        logits = ours(config, weights, src, tgt)
        logits[where] = value
        return logits

    result = triptych.check(forward, DECODER)
    assert (result.ok, result.causes) == (False, ())
    assert "unexplained" in str(result)


def test_a_port_that_is_all_nan_on_long_rows_fails():
    def forward(config, weights, src, tgt):
        return ours(config, weights, src, tgt) * (np.nan if tgt.shape[1] > 40 else 1)

    assert triptych.check(forward, DECODER).unexplained.where == (
        "a row of 64 tokens (NaN or infinity)",
    )


@pytest.mark.parametrize(
    ("crashes", "words"),
    [
        (lambda config, tgt: tgt.shape[1] > 40, "on a row of 64 tokens"),
        (lambda config, tgt: len(tgt) == 1, "on a row of 29 tokens"),
        (lambda config, tgt: config.tgt_pad_id != 0, "on tgt_pad_id=4"),
    ],
)
def test_a_port_that_crashes_on_what_the_config_allows_does_not_agree(crashes, words):
    def forward(config, weights, src, tgt):
        assert not crashes(config, tgt)
        return ours(config, weights, src, tgt)

    with pytest.raises(triptych.InputError, match=words):
        triptych.check(forward, DECODER)


def test_the_verdict_says_what_was_too_long_to_try():
    result = triptych.check(ours, DECODER.replace(max_len=4096, window=2048))
    assert result.verdict.endswith("up to 1,100 tokens, which are too short to show its window.")


@pytest.mark.slow
def test_the_stated_tolerance_is_the_limit_whatever_the_verdict():
    def scaled(factor):
        return triptych.check(lambda *arguments: ours(*arguments) * factor, config)

    config = DECODER.replace(max_len=8)
    limit = scaled(1).tolerance
    below, above = scaled(1 + 0.8 * limit), scaled(1 + 1.2 * limit)
    assert (below.ok, above.ok) == (True, False)
    assert below.error < below.tolerance == limit == above.tolerance < above.error


@pytest.mark.slow
def test_a_port_that_is_wrong_for_a_single_token_fails_by_that_error():
    def forward(config, weights, src, tgt):
        return ours(config, weights, src, tgt) * (1.01 if tgt.shape == (1, 1) else 1)

    rest = triptych.check(forward, DECODER).unexplained
    assert rest.where == ("a single token",)
    assert rest.error == pytest.approx(0.01, rel=0.01)
