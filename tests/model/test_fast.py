"""The tuned path passes the same agreement tests as the readable one."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings

import impl_flax.fast
import impl_numpy.fast
import impl_torch.fast
from tests.configs import VARIANTS, cases
from tests.support import TINY
from triptych import InputError, init_weights
from triptych.running.agreement import TOLERANCES, step_error
from triptych.running.backends import get_backend
from triptych.running.batches import Batch, random_batch


def tuned_error(backend, config, batch, dtype="float32", products=None):
    exact = impl_numpy.Transformer.from_weights(config, init_weights(config, dtype="float64"))
    with backend.running(dtype):
        model = backend.build(config, init_weights(config, dtype=dtype))
        tuned = backend.module().optimize(model, products)
        output = backend.numpy(tuned(**backend.arrays(batch.arguments)))
    assert output.dtype == dtype
    assert np.isfinite(output).all()
    paddings = batch.src_padding, batch.tgt_padding
    return step_error("output", output, exact(**batch.arguments), *paddings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_tuned_model_agrees(backend, variant):
    config = VARIANTS[variant]
    assert tuned_error(backend, config, random_batch(config, 3, 7, 5)) < 1e-5


def test_the_tuned_model_agrees_in_float64_without_padding(backend):
    config = VARIANTS["bart-like"]
    assert (
        tuned_error(backend, config, random_batch(config, 9, 8, 10, padded=False), "float64")
        < 1e-11
    )


@settings(max_examples=40)
@given(cases())
def test_tuned_pytorch_and_numpy_agree_for_any_config(case):
    config, sizes = case
    for impl in ("torch", "numpy"):
        for dtype, tolerance in TOLERANCES.items():
            error = tuned_error(get_backend(impl), config, random_batch(config, *sizes), dtype)
            assert error < tolerance.output


@pytest.mark.parametrize("source_rows", [[[1], [1], [0]], [[0], [0], [0]]])
def test_padding_may_lie_anywhere_and_hide_whole_rows(backend, source_rows):
    src = np.array([[0, 9, 2, 0, 5, 3, 8], [6, 1, 8, 2, 9, 4, 7], [3] * 7]) * source_rows
    tgt = np.array([[0, 0, 0, 0, 0], [0, 0, 8, 0, 2], [1, 6, 5, 4, 3]])
    for extra in ({}, {"tgt_positions": tgt + 1}):
        batch = Batch({"src": src, "tgt": tgt, **extra}, src == 0, tgt == 0)
        assert tuned_error(backend, TINY, batch) < 1e-5


@pytest.mark.parametrize("impl", ["flax", "numpy"])
def test_attention_in_blocks_agrees(impl, monkeypatch):
    backend = get_backend(impl)
    monkeypatch.setattr(backend.module("fast"), "_SCORES_PER_BLOCK", 100)
    assert tuned_error(backend, TINY, random_batch(TINY, 2, 23, 19)) < 1e-5


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_numpys_linear_maps_in_blocks_agree(rows, monkeypatch):
    monkeypatch.setattr(impl_numpy.fast, "_OUTPUTS_PER_BLOCK", 5)
    assert tuned_error(get_backend("numpy"), TINY, random_batch(TINY, rows, 7, 5)) < 1e-5


def test_the_given_model_is_left_as_it_was(backend):
    weights, arguments = init_weights(TINY), backend.arrays(random_batch(TINY, 3, 7, 5).arguments)
    model = backend.build(TINY, weights)
    before = backend.numpy(model(**arguments))
    backend.module().optimize(model)(**arguments)
    assert np.array_equal(backend.numpy(model.trace(**arguments)["output"]), before)
    assert all(np.array_equal(weight, weights[name]) for name, weight in model.to_weights().items())


def test_pytorch_takes_a_plain_route_without_its_private_operators(monkeypatch):
    def missing(*_):
        raise AttributeError

    monkeypatch.setattr(impl_torch.onednn, "pack", missing)
    monkeypatch.setattr(impl_torch.onednn, "works", impl_torch.onednn.works.__wrapped__)
    assert tuned_error(get_backend("torch"), TINY, random_batch(TINY, 3, 7, 5)) < 1e-5


def test_bfloat16_is_close_but_does_not_agree(backend):
    batch = random_batch(TINY, 3, 7, 5)
    if backend.name == "numpy":
        with pytest.raises(InputError, match="bfloat16"):
            tuned_error(backend, TINY, batch, products="bfloat16")
    else:
        assert 1e-4 < tuned_error(backend, TINY, batch, products="bfloat16") < 3e-2


def test_no_implementation_holds_all_the_scores_of_a_long_sequence():
    length = 4096
    config = VARIANTS["encoder"].replace(num_encoder_layers=1, max_len=length)
    weights, src = init_weights(config), np.ones((1, length), int)
    one_heads_scores = 4 * length**2

    tuned = impl_numpy.optimize(impl_numpy.Transformer.from_weights(config, weights))
    tracemalloc.start()
    tuned(src)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < one_heads_scores / 3

    layer = impl_flax.optimize(impl_flax.Transformer.from_weights(config, weights)).encoder.layers[
        0
    ]
    packing = impl_flax.fast.Packing(src == 0)
    arguments = layer, np.zeros((1, length, 24), "f"), impl_flax.fast.Layout(packing, packing)
    compiled = jax.jit(lambda layer, *rest: layer(*rest)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < one_heads_scores / 3

    tuned = impl_torch.optimize(impl_torch.Transformer.from_weights(config, weights))
    with torch.profiler.profile(profile_memory=True) as profile:
        tuned(torch.tensor(src))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < one_heads_scores / 3
