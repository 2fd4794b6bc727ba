"""Today's parts in a port that is a function, long rows, and the line between cause and guess."""

import numpy as np
import pytest

import impl_numpy
import triptych
from benchmarks.faulty_llamas import FAULTS, LLAMA, config_for, port

ONE_EACH = {cause: fault for fault, (cause, _) in FAULTS.items()}


def ours(config, weights, src, tgt):
    return impl_numpy.Transformer.from_weights(config, weights)(src, tgt)


@pytest.mark.parametrize(
    "fault",
    [pytest.param(x, marks=[] if x in ONE_EACH.values() else pytest.mark.slow) for x in FAULTS],
)
def test_each_fault_is_named_and_nothing_else_is(fault):
    config = config_for(fault)
    assert triptych.check(port(), config).ok
    result = triptych.check(port(fault), config)
    assert ([cause.id for cause in result.causes], result.unexplained) == ([FAULTS[fault][0]], None)


def test_a_first_draft_of_a_llama_has_all_four_faults_named():
    result = triptych.check(
        port("RMSNorm eps 1e-6", "neighbours paired", "base 10000", "key heads tiled"), LLAMA
    )
    assert result.settings == {"layer_norm_eps": 1e-6, "positions": "rotary", "rotary_base": 1e4}
    assert [cause.id for cause in result.causes if cause.kind == "mistake"] == ["grouped-queries"]
    assert result.unexplained is None


def test_a_router_that_ties_everywhere_explains_nothing():
    faults = ("logits unscaled", "shares not rescaled", "no gate")
    result = triptych.check(port(*faults), config_for(*faults))
    assert {cause.id for cause in result.causes} == {"logit-scale", "routing", "gate"}


def test_a_window_that_only_a_long_row_shows_is_measured():
    def forward(config, weights, src, tgt):
        return ours(config.replace(window=137, window_pattern="fw"), weights, src, tgt)

    result = triptych.check(forward, LLAMA.replace(max_len=200))
    assert (result.settings, result.longest) == ({"window": 137, "window_pattern": "fw"}, 200)
    assert result.error < result.tolerance < result.causes[0].size
    assert "200 tokens" in str(result)


def test_an_unknown_fault_on_long_rows_is_placed_by_its_position():
    def forward(config, weights, src, tgt):
        return ours(config, weights, src, tgt) * (np.arange(tgt.shape[1]) < 50)[:, None]

    result = triptych.check(forward, LLAMA.replace(num_decoder_layers=1))
    assert (result.ok, result.causes) == (False, ())
    assert result.unexplained.where == ("a row of 64 tokens, from position 50 on",)


@pytest.mark.slow
def test_a_known_cause_that_an_unknown_one_mimics_is_only_a_guess():
    def forward(config, weights, src, tgt):
        # Where the gain is 1, this looks like doubled logits, or like a gain of 1 + w.
        gain = weights["decoder.norm.weight"]
        return ours(config, weights | {"decoder.norm.weight": 2 * gain**3}, src, tgt)

    result = triptych.check(forward, LLAMA.replace(num_decoder_layers=1))
    assert (result.causes, len(result.guesses)) == ((), 1)
    assert result.unexplained
    assert "fix" not in result.to_dict()["guesses"][0]


@pytest.mark.slow
def test_rotary_positions_that_count_padding_are_not_blamed_on_the_batch_axis():
    def forward(config, weights, src, tgt):
        return ours(config.replace(positions_skip_padding=False), weights, src, tgt)

    config = LLAMA.replace(num_decoder_layers=1, tgt_pad_id=0, positions_skip_padding=True)
    result = triptych.check(forward, config.replace(window=None))
    assert [cause.summary for cause in result.causes] == [
        "counts padding when it numbers positions"
    ]


def test_a_large_vocabulary_is_compared_in_every_column():
    def forward(config, weights, src, tgt):
        return ours(config, weights, src, tgt) * (np.arange(500) < 499)

    config = LLAMA.replace(tgt_vocab_size=500, num_decoder_layers=1, tie_embeddings="decoder")
    assert triptych.check(ours, config).ok
    assert not triptych.check(forward, config).ok
