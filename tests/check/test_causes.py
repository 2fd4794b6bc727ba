"""Faulty ports are diagnosed from their output alone, and correct ones are left in peace."""

import numpy as np
import pytest

import impl_numpy
import triptych
from benchmarks.faulty_ports import FAULTS, port, tracing_port
from tests.support import TINY
from triptych.models.running.backends import get_backend
from triptych.system.terminal import quiet
from triptych.verify.check import behaviour, remainder
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.isolation import ProbeSet
from triptych.verify.check.port import Port
from triptych.verify.check.probes import Sizes
from triptych.verify.check.result import Cause

SMALL = TINY.replace(num_encoder_layers=1, num_decoder_layers=2)
ONE_DECODER_LAYER = TINY.replace(num_encoder_layers=0, num_decoder_layers=1)
DESIGNS = [
    TINY,
    TINY.replace(
        norm_first=True, final_norm=True, activation="gelu_tanh", tie_embeddings="decoder"
    ),
    TINY.replace(num_encoder_layers=0, positions="learned", position_offset=2, tgt_pad_id=None),
    TINY.replace(
        num_decoder_layers=0, embedding_norm=True, type_vocab_size=2, layer_norm_eps=1e-12
    ),
    TINY.replace(tgt_vocab_size=37, tie_embeddings="all", src_pad_id=1, attention_bias=False),
    TINY.replace(src_vocab_size=2, tgt_vocab_size=3, max_len=2, positions="sinusoidal_halves"),
]


def ours(config, weights, src, tgt):
    return impl_numpy.Transformer.from_weights(config, weights)(src, tgt)


def ids(result):
    return {cause.id for cause in result.causes}


# A fault for each cause, and those that take a path of their own. The benchmark tries them all.
ONE_EACH = {cause: fault for fault, cause in FAULTS.items()}
SPECIAL = ["cross-attention to itself", "source mask inverted", "float16"]


@pytest.mark.parametrize("fault", [*ONE_EACH.values(), *SPECIAL])
def test_each_fault_is_named_and_nothing_else_is(fault):
    result = triptych.check(port(fault), SMALL)
    assert (result.ok, ids(result), result.unexplained) == (False, {FAULTS[fault]}, None)


@pytest.mark.parametrize("impl", ["numpy", "torch"])
@pytest.mark.parametrize("config", DESIGNS)
def test_a_correct_port_agrees_at_every_step(config, impl):
    backend = get_backend(impl)

    def forward(config, weights, src, tgt):
        arguments = [None if ids is None else backend.array(ids) for ids in (src, tgt)]
        return backend.build(config, weights).trace(*arguments)

    result = triptych.check(forward, config)
    assert (result.ok, result.causes, result.first_divergence) == (True, (), None)


def test_a_finite_mask_fill_and_nan_at_padded_positions_are_only_notes():
    def forward(config, weights, src, tgt):
        output = port()(config, weights, src, tgt)
        return np.where((tgt == config.tgt_pad_id)[..., None], np.nan, output)

    result = triptych.check(forward)
    assert result.ok
    assert ["padded positions" in note for note in result.notes] == [True, False]


def test_choices_alone_make_a_correct_transformer_whose_settings_work():
    forward = port("pre-norm", "final norm", "eps 1e-6", "gelu")
    result = triptych.check(forward, SMALL)
    assert not result.ok
    assert "a correct Transformer, with " in result.verdict
    assert "--set norm_first=true" in result.verdict
    expected = {
        "norm_first": True,
        "final_norm": True,
        "layer_norm_eps": 1e-6,
        "activation": "gelu",
    }
    assert result.settings == expected
    assert triptych.check(forward, SMALL.replace(**result.settings)).ok


@pytest.mark.slow
def test_choices_and_three_mistakes_are_found_together():
    faults = ("unscaled tokens", "gelu", "unscaled scores", "no future mask", "log-probabilities")
    result = triptych.check(port(*faults), SMALL)
    assert ids(result) == {FAULTS[fault] for fault in faults}
    assert "3 mistakes and 2 choices" in result.verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults",
    [
        ("no residual in one place", "sinusoid halves", "eps outside"),
        ("pre-norm", "unscaled tokens", "base 5000"),
        ("no residual in the encoder's feed-forward", "gelu"),
        ("no residual around self-attention", "unscaled scores"),
        ("float16", "eps 1e-6"),
        ("first layer repeated", "scores over 8"),
    ],
    ids=" and ".join,
)
def test_a_fault_is_found_behind_one_that_hides_it(faults):
    result = triptych.check(port(*faults))
    assert ids(result) == {FAULTS[fault] for fault in faults}
    assert not result.unexplained


@pytest.mark.slow
def test_pre_norm_in_the_encoder_alone_is_not_blamed_on_cross_attention():
    result = triptych.check(port("pre-norm in the encoder"))
    assert (ids(result), result.unexplained) == ({"norm-order"}, None)


def test_low_precision_is_not_blamed_once_float32_reproduces_the_port(monkeypatch):
    mistaken = Cause("low-precision", "computes in low precision", "a ReLU's kink", "")
    monkeypatch.setattr(behaviour, "rounding", lambda *_: (3e-3, mistaken))
    assert ids(triptych.check(port("unscaled scores"), SMALL)) == {"attention-scale"}


@pytest.mark.slow
def test_a_skipped_sublayer_is_not_taken_for_pre_norm():
    faults = ("eps 1e-6", "sinusoid halves", "one cross-attention skipped")
    assert ids(triptych.check(port(*faults))) == {FAULTS[fault] for fault in faults}


def test_a_fault_in_one_place_is_placed_there():
    (cause,) = triptych.check(port("one query matrix transposed")).causes
    assert cause.where == ("decoder.layers.0.cross_attention.query.weight",)
    (cause,) = triptych.check(port("no mask in cross-attention"), SMALL).causes
    assert cause.summary == "does not mask padding, in decoder.layers.*.cross_attention"


def test_an_epsilon_is_found_though_ordinary_weights_hide_it():
    result = triptych.check(tracing_port("eps 1e-6"), SMALL)
    (cause,) = result.causes
    assert result.error < result.tolerance
    assert 1e-6 < cause.size < result.tolerance
    assert "1e-6, Flax's default" in cause.summary
    assert result.first_divergence.startswith("encoder.layers.0")


@pytest.mark.slow
def test_a_mask_that_makes_everything_nan_is_still_named():
    result = triptych.check(port("hides itself", "fills with -inf"), SMALL)
    assert ids(result) == {"future-mask", "masked-row-nan"}
    assert result.to_dict()["error"] == np.inf


def test_an_unknown_fault_is_located_and_not_named_but_a_known_one_beside_it_is():
    result = triptych.check(port("cubic", "unscaled scores", "unscaled tokens"), ONE_DECODER_LAYER)
    assert ids(result) == {"attention-scale", "embedding-scale"}
    assert result.verdict.endswith("1 mistake, 1 choice and an unexplained difference.")
    assert result.unexplained.where[0] == "decoder.layers.0.feed_forward alone"
    assert "every self_attention sublayer" in " ".join(result.unexplained.ruled_out)


@pytest.mark.slow
def test_a_tensor_that_was_never_loaded_is_named():
    name = "decoder.layers.0.feed_forward.hidden.weight"
    initial = np.random.default_rng(1).normal(size=(24, 56)).astype(np.float32)

    def forward(config, weights, src, tgt):
        return ours(config, weights | {name: initial}, src, tgt)

    (cause,) = triptych.check(forward, ONE_DECODER_LAYER).causes
    assert (cause.id, cause.where) == ("unused-weight", (name,))
    assert cause.size > 0.1


def test_a_port_that_reads_rows_as_positions_still_uses_its_queries():
    def forward(config, weights, src, tgt):
        return ours(config, weights, None, tgt.T).swapaxes(0, 1)

    probes = ProbeSet(ONE_DECODER_LAYER, Sizes(5, 7, 7), dict)
    comparison = Comparison(Port(forward, row_by_row=True), probes)
    failed = [probes.only("", (), ("decoder.layers.0.self_attention.query.weight",))]
    assert not list(remainder.unused(comparison, {}, failed, quiet))


@pytest.mark.parametrize(
    ("fault", "words", "size"),
    [
        ("padded queries hidden", "hides padded queries too", np.inf),
        ("sees itself", "on a source that is all padding", 0),
    ],
)
def test_nan_is_traced_to_the_query_that_has_no_key(fault, words, size):
    result = triptych.check(port(fault, "fills with -inf"), SMALL)
    (cause,) = result.causes
    assert (cause.id, cause.size, result.unexplained) == ("masked-row-nan", size, None)
    assert words in cause.evidence


def test_a_target_needs_no_padding_mask():
    forward = port("no target padding mask")
    result = triptych.check(forward, SMALL)
    assert result.verdict.endswith("a correct Transformer, with --set tgt_pad_id=none")
    assert triptych.check(forward, SMALL.replace(**result.settings)).ok


@pytest.mark.parametrize(
    ("fault", "harmless"),
    [("target padding along queries", True), ("no mask in cross-attention", False)],
)
def test_a_mask_that_is_right_on_right_padded_rows_is_said_to_be(fault, harmless):
    (cause,) = triptych.check(port(fault), SMALL).causes
    assert (cause.size == 0, "only if padding comes before" in cause.summary) == (harmless,) * 2


def test_an_activation_after_the_second_map_is_named():
    (cause,) = triptych.check(port("relu at the end"), ONE_DECODER_LAYER).causes
    assert "after the second feed-forward map" in cause.summary


def test_the_first_step_that_differs_is_the_first_computed():
    result = triptych.check(tracing_port("gelu"), SMALL)
    assert result.first_divergence == "encoder.layers.0.feed_forward"


def test_assert_matches_raises_the_diagnosis():
    triptych.assert_matches(port())
    with pytest.raises(AssertionError, match="softmax-output"):
        triptych.assert_matches(port("probabilities"))
