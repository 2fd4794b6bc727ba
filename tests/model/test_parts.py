"""What is particular to each of the modern parts."""

import importlib

import jax
import numpy as np
import pytest

import impl_flax
import impl_numpy
from tests.support import TINY
from triptych import InputError, init_weights, load, load_config
from triptych.verify.agreement import relative_error

DECODER = TINY.replace(num_encoder_layers=0, num_decoder_layers=1, norm_first=True, max_len=256)
DELTA = DECODER.replace(mixer_pattern="d", positions="none")
LATENT = DECODER.replace(d_latent=7, d_shared_key=4, value_head_size=5, positions="rotary")


def module(backend, name):
    return importlib.import_module(f"impl_{backend.name}.{name}")


def read(cache, ids, start):
    """The logits of the tokens from `start` on, by way of the cache."""
    columns = np.arange(ids.shape[1])
    future = (columns > columns[start:, None])[None, None]
    return cache.step(ids[:, start:], columns[None, start:], future, ids.shape[1] - start)


@pytest.mark.parametrize("impl", ["torch", "numpy", pytest.param("flax", marks=pytest.mark.slow)])
def test_a_llama_generates_through_the_papers_attention_unless_it_is_tuned(impl, monkeypatch):
    kernel, calls = importlib.import_module(f"impl_{impl}.modern.kernel"), []
    papers = importlib.import_module(f"impl_{impl}.attention").scaled_dot_product_attention
    assert kernel.scaled_dot_product_attention is papers
    monkeypatch.setattr(
        kernel, "scaled_dot_product_attention", lambda *given: calls.append(1) or papers(*given)
    )
    config, tokens = load_config("modern", num_decoder_layers=1, d_ff=3), []
    for optimize in (True, False):
        loaded = load(config, impl, optimize=optimize)
        tokens.append(loaded.generate_tokens([[4, 5, 6]], max_new_tokens=3))
        assert bool(calls) != optimize
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("rate", [0.01, 30.0])
def test_the_chunked_delta_rule_is_the_recurrence(backend, rate):
    """Over several chunks and a part of one, for heads that remember and heads that forget."""
    random = np.random.default_rng(0)
    query, key, value = (random.normal(size=(2, 150, 3, width)) for width in (4, 4, 5))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    decay, strength = random.random((2, 2, 150, 3))
    inputs = query, key, value, -rate * decay, strength, random.normal(size=(2, 3, 4, 5))
    expected = impl_numpy.modern.delta.delta_rule(*inputs)
    with backend.running("float64"):
        chunked = module(backend, "fast.delta").chunked_delta_rule
        chunked = jax.jit(chunked) if backend.name == "flax" else chunked
        for actual, exact in zip(chunked(*map(backend.array, inputs)), expected, strict=True):
            assert relative_error(backend.numpy(actual), exact) < 1e-11


def test_padding_anywhere_in_a_row_stays_out_of_a_recurrent_state(backend):
    ids, is_real = np.array([[5, 9, 2, 7, 3]]), np.array([0, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 1]) == 1
    padded = np.full((1, 12), 11)
    padded[:, is_real] = ids
    weights = init_weights(DELTA)
    model = backend.build(DELTA, weights)
    call = jax.jit(model) if backend.name == "flax" else model
    logits = call(**backend.arrays({"tgt": padded, "tgt_padding": ~is_real[None]}))
    expected = impl_numpy.Transformer.from_weights(DELTA, weights)(tgt=ids)
    assert relative_error(backend.numpy(logits)[:, is_real], expected) < 1e-5


def test_the_absorbed_form_on_the_cached_latent_is_the_plain_form(backend):
    ids, weights = np.array([[5, 9, 2, 7, 3]]), init_weights(LATENT, dtype="float64")
    plain = impl_numpy.Transformer.from_weights(LATENT, weights)(tgt=ids)
    with backend.running("float64"):
        cache = backend.cache(backend.build(LATENT, weights), 5, 1, {})
        assert relative_error(read(cache, ids, 0), plain) < 1e-11
    [held] = getattr(cache, "cache", cache).layers[0].own.arrays
    assert sorted(held.shape)[:2] == [1, 1], "one row, and one latent for all the heads"
    assert held.shape[-1] == 7 + 4


@pytest.mark.parametrize("config", [DECODER.replace(window=4), DELTA], ids=["window", "delta"])
def test_a_window_and_a_recurrence_hold_no_more_for_more_tokens(backend, config):
    cache = backend.cache(backend.build(config, init_weights(config)), 64, 1, {})
    ids, sizes = np.ones((1, 48), int), []
    for start in range(0, 48, 8):
        read(cache, ids[:, : start + 8], start)
        arrays = getattr(cache, "cache", cache).layers[0].own.arrays
        sizes.append(sum(backend.numpy(x).size for x in arrays))
    window, matrices_and_recent = 2 * 4 * 24, 4 * 6 * 6 + 3 * 3 * 24
    assert set(sizes) == {window if config.window else matrices_and_recent}


@pytest.mark.parametrize("beams", [1, 2])
def test_long_rotary_generation_turns_the_whole_sequence_anew_past_the_original_length(beams):
    config = DECODER.replace(
        positions="rotary",
        rotary_scaling="long",
        rotary_original_len=5,
        rotary_short_factors=[1.0, 1.0, 1.0],
        rotary_long_factors=[7.0, 5.0, 3.0],
        num_decoder_layers=2,
        tgt_pad_id=None,
    )
    loaded, prompts = load(config, "numpy", dtype="float64"), [[4, 5, 6], [7, 8, 9, 3, 2, 1]]
    results = loaded.generate_tokens(prompts, max_new_tokens=8, num_beams=beams)
    for prompt, tokens in zip(prompts, results, strict=True):
        rows = [(0.0, prompt)]
        for _ in range(8):
            logits = loaded.model(tgt=np.array([row for _, row in rows]))[:, -1]
            scores = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
            rows = [
                (total + score, [*row, token])
                for (total, row), of_row in zip(rows, scores, strict=True)
                for token, score in enumerate(of_row)
            ]
            rows = sorted(rows, reverse=True)[:beams]
        assert prompt + tokens == rows[0][1]


def test_flaxs_experts_cost_what_the_chosen_ones_do():
    def flops(num_experts):
        config = DECODER.replace(num_experts=num_experts, experts_per_token=2, d_expert=512)
        experts = impl_flax.Transformer.from_weights(config, init_weights(config))
        call = jax.jit(lambda model, x: model.decoder.layers[0].feed_forward(x))
        return call.lower(experts, np.zeros((1, 256, 24), "f")).cost_analysis()["flops"]

    chosen = 256 * 2 * (2 * 2 * 24 * 512)
    assert chosen < flops(16) < 2.2 * chosen  # every expert on every token would be 8 times


def test_a_model_with_a_task_head_says_that_it_cannot_generate():
    loaded = load(DECODER.replace(task_head="spans"), "numpy")
    with pytest.raises(InputError, match="task_head = 'spans'"):
        loaded.generate_tokens([[4, 5]])
