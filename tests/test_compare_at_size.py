"""What `compare` needs for real models: a layer at a time, token by token, and ties."""

import tracemalloc
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from scipy.special import logit

import impl_numpy
import impl_torch
from tests.configs import COVERING, GENERATED
from tests.support import TINY
from triptych import compare, init_weights, save
from triptych.models.costs.needs import FRAMEWORKS
from triptych.models.running.backends import get_backend
from triptych.models.running.batches import random_batch
from triptych.verify.agreement import step_error
from triptych.verify.compare import pieces
from triptych.verify.compare.forward import Runner
from triptych.verify.compare.rounding import all_round_alike, router_margins
from triptych_specs.layers import layer_groups
from triptych_specs.weights import RandomWeights


@pytest.fixture
def numpy_alone(monkeypatch):
    monkeypatch.setattr(
        import_module("triptych.verify.compare.compare"), "IMPLEMENTATIONS", ["numpy"]
    )


@pytest.fixture
def without_flax(monkeypatch):
    names = ["torch", "numpy"]
    monkeypatch.setattr(import_module("triptych.verify.compare.compare"), "IMPLEMENTATIONS", names)


@pytest.fixture
def by_layers(monkeypatch):
    """Even for a tiny model, and with its vocabulary in several ranges."""
    monkeypatch.setattr(pieces, "OUTPUT_NUMBERS", 500)
    module = import_module("triptych.verify.compare.compare")
    monkeypatch.setattr(module, "plan", lambda *_: (True, 0))


def peak_bytes(*arguments, **keywords):
    tracemalloc.start()
    result = compare(*arguments, **keywords)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.ok
    return peak


@pytest.mark.parametrize(("config", "sizes"), GENERATED)
def test_the_pieces_compute_every_value_of_the_whole_model(config, sizes):
    if len(config.stacks) > 1 and any(len(layer_groups(config, x)) > 1 for x in config.stacks):
        config = config.replace(**{name: x[0] for name, x in config.patterns.items()})
    weights, batch = init_weights(config, dtype="float64"), random_batch(config, *sizes)
    whole = impl_numpy.Transformer.from_weights(config, weights).trace(**batch.arguments)

    runner, found = Runner(get_backend("numpy"), "float64"), {"output": whole["output"] * 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "OUTPUT_NUMBERS", 100)
        for piece in pieces.layer_by_layer(config, weights, batch):
            values = piece.renamed(runner.trace(runner.build(piece), piece))
            if "output" in values:
                found["output"][..., piece.vocabulary] = values.pop("output")
            found |= values
    assert found.keys() == whole.keys()
    for step, value in whole.items():
        assert step_error(step, found[step], value, batch.src_padding, batch.tgt_padding) < 1e-11, (
            step
        )


def test_a_layer_at_a_time_finds_what_one_pass_finds(checkpoints, numpy_alone, request):
    texts = ["Two dogs play in the snow.", "A child."]
    whole = compare(checkpoints["bart"], text=texts)
    request.getfixturevalue("by_layers")
    cut = compare(checkpoints["bart"], text=texts)
    assert (whole.by_layers, cut.by_layers, cut.ok) == (False, True, True)
    whole, cut = whole.implementations["numpy"], cut.implementations["numpy"]
    assert list(cut.errors) == list(whole.errors)
    assert (cut.predicted_ids, cut.output_shape) == (whole.predicted_ids, whole.output_shape)


@pytest.mark.slow
def test_all_three_agree_a_layer_at_a_time(by_layers):
    result = compare("tiny")
    assert result.ok
    assert "cached layers" in str(result)


def test_memory_does_not_grow_with_depth_and_is_within_the_estimate(numpy_alone, monkeypatch):
    monkeypatch.setattr(pieces, "WHOLE_UP_TO", 0)
    config = TINY.replace(num_encoder_layers=0, d_model=256, d_ff=1024)
    shallow, deep = (config.replace(num_decoder_layers=depth) for depth in (3, 12))
    compare(shallow)  # so that the imports are done
    peak = peak_bytes(deep)
    assert peak < 1.1 * peak_bytes(shallow)
    assert peak < pieces.plan(deep, (3, 12, 9), "float32")[1] - FRAMEWORKS < 2 * peak


def test_the_estimate_for_a_whole_model_covers_what_numpy_allocates(numpy_alone):
    config = TINY.replace(d_model=256, d_ff=1024)
    peak = peak_bytes(config, batch_size=8, src_len=64, tgt_len=60)
    assert peak < pieces.plan(config, (8, 64, 60), "float32")[1] - FRAMEWORKS < 2 * peak


def test_random_weights_are_the_same_in_any_order():
    lazy, weights = RandomWeights(TINY, 3, "float32"), init_weights(TINY, 3)
    for name in [*reversed(weights), *weights]:
        assert np.array_equal(lazy[name], weights[name])


def test_nothing_is_allocated_for_the_whole_of_max_len():
    config = TINY.replace(num_encoder_layers=0, positions="rotary", max_len=10**12)
    assert compare(config.replace(num_decoder_layers=1)).ok


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize(("config", "sizes"), COVERING)
def test_every_part_is_compared_whole_and_a_layer_at_a_time(
    config, sizes, is_cut, numpy_alone, request
):
    if is_cut and len(config.stacks) == 1:
        request.getfixturevalue("by_layers")
    result = compare(config, batch_size=sizes[0], src_len=sizes[1], tgt_len=sizes[2])
    assert result.ok, str(result)
    assert ("cached" in result.implementations["numpy"].path_errors) == config.predicts_tokens


@pytest.mark.parametrize("length", [4, 5, 9])
def test_a_cache_is_judged_where_the_length_decides_the_rotation(length, numpy_alone):
    factors = {"rotary_short_factors": [1.0] * 2, "rotary_long_factors": [3.0] * 2}
    long = {"positions": "rotary", "rotary_scaling": "long", "rotary_original_len": 4}
    config = TINY.replace(num_encoder_layers=0, head_size=4, **long, **factors)
    assert compare(config, tgt_len=length).ok


def test_a_window_that_the_input_does_not_try_is_mentioned(numpy_alone):
    said = [compare(TINY.replace(window=x)).fits_in_window for x in (11, 12)]
    assert said == [False, True]


ROUTER = "decoder.layers.0.feed_forward.router"


@pytest.fixture
def tied_router(tmp_path, without_flax):
    """A checkpoint whose two experts' logits differ by far less than float32 can tell."""
    config = TINY.replace(
        num_encoder_layers=0, num_decoder_layers=1, num_experts=2, experts_per_token=1
    )
    weights = init_weights(config, dtype="float64")
    router = weights[f"{ROUTER}.weight"]
    router[:, 1] = router[:, 0] * (1 + 1e-10)
    save(impl_numpy.Transformer.from_weights(config, weights), tmp_path / "tied")
    return tmp_path / "tied"


def test_float64_decides_where_the_router_ties(tied_router):
    result = compare(tied_router)
    assert (result.ok, result.dtype, result.router_tie) == (True, "float64", ROUTER)
    assert result.float32_divergence == "decoder.layers.0.feed_forward"
    assert "ties within rounding" in str(result)


def test_a_tie_excuses_no_fault(tied_router, monkeypatch):
    monkeypatch.setitem(impl_torch.layers.ACTIVATIONS, "relu", abs)
    result = compare(tied_router)
    assert (result.ok, result.first_divergence("torch")) == (False, "decoder.layers.0.feed_forward")


@pytest.mark.parametrize(
    ("options", "bias", "is_tie"),
    [
        ({}, [0, 0, 0, 0], False),
        ({}, [0.1, 0, 0, 0], True),  # the first two experts, once the bias is added
        ({"expert_groups": 2}, [0, 0, 0.3, 0.15], True),  # the two groups, and no two experts
        ({"expert_groups": 2}, [0, 0, 0.25, 0.1], False),
    ],
)
def test_a_tie_is_measured_on_what_the_router_really_chooses_by(options, bias, is_tie):
    routing = {"router_scores": "sigmoid", "selection_bias": True, "experts_per_token": 1}
    config = TINY.replace(num_encoder_layers=0, num_experts=4, **routing, **options)
    weights = init_weights(config, dtype="float64")
    weights["decoder.layers.0.feed_forward.routing.selection_bias"] = np.array(bias, float)
    model = impl_numpy.Transformer.from_weights(config, weights)
    trace = {ROUTER: logit([[[0.4, 0.5, 0.15, 0.3 - 1e-9]]])}
    margins = router_margins(model, trace, random_batch(config, 1, 1, 1))
    assert (margins[ROUTER] < 1e-7) == is_tie


def test_a_clear_choice_is_no_tie(numpy_alone):
    result = compare(TINY.replace(num_experts=4))
    assert (result.ok, result.dtype, result.router_tie) == (True, "float32", None)


def test_float64_decides_where_the_model_magnifies_rounding(tmp_path, without_flax):
    config = TINY.replace(num_encoder_layers=0, num_decoder_layers=1)
    weights = init_weights(config)
    weights["decoder.layers.0.self_attention.key.bias"] += 1e4  # the softmax takes it out again
    save(impl_numpy.Transformer.from_weights(config, weights), tmp_path / "large")
    result = compare(tmp_path / "large")
    assert (result.ok, result.dtype, result.router_tie) == (True, "float64", None)
    assert result.float32_divergence == "decoder.layers.0.self_attention.weights"
    assert 1e-4 < result.float32_error < 0.1
    assert (result.tolerance.output, result.tolerance.intermediate < 2e-9) == (1e-11, True)


def test_one_implementation_that_rounds_worse_than_the_others_fails(without_flax, monkeypatch):
    def relu_in_half_precision(x):
        return (x.astype(np.float16).astype(x.dtype) if x.dtype == np.float32 else x).clip(0)

    monkeypatch.setitem(impl_numpy.layers.ACTIVATIONS, "relu", relu_in_half_precision)
    result = compare(TINY)
    assert (result.ok, result.dtype) == (False, "float32")


@pytest.mark.parametrize(
    ("step", "error", "alike"),
    [
        ("decoder.layers.0.feed_forward", 5e-4, True),
        ("decoder.layers.0.feed_forward", 5e-2, False),
        ("output", 5e-4, False),
    ],
)
def test_rounding_may_grow_a_layer_earlier_in_one_of_them(without_flax, step, error, alike):
    result = compare(TINY)
    outcomes = {
        impl: replace(outcome, errors=outcome.errors | {"decoder.layers.1.feed_forward": 1e-3})
        for impl, outcome in result.implementations.items()
    }
    outcomes["torch"].errors[step] = error
    assert all_round_alike(replace(result, implementations=outcomes)) == alike
