"""The tuned path passes the same agreement tests as the readable one."""

import copy
import pickle
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from flax import nnx

import impl_flax.fast
import impl_numpy.fast
import impl_torch.fast
from tests.configs import VARIANTS, for_each_implementation
from tests.support import TINY, compilations
from triptych import InputError, init_weights, load
from triptych.models.generation.beam_cache import BeamCache
from triptych.models.running.backends import get_backend
from triptych.models.running.batches import Batch, random_batch
from triptych.verify.agreement import TOLERANCES, relative_error, step_error


@pytest.fixture(autouse=True)
def treated_as_large(monkeypatch):
    """Tiny models would otherwise skip the packing of tokens and of matrices."""
    for package in (impl_torch, impl_flax, impl_numpy):
        monkeypatch.setattr(package.fast.model, "PACKS_FROM", 0)
        monkeypatch.setattr(package.fast.linear, "_SMALL_MATRIX", 0)
    for package in (impl_torch, impl_numpy):
        monkeypatch.setattr(package.fast.packing, "_TOKENS_PER_READ", 3)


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
def test_the_tuned_model_agrees_on_little_work(backend, variant, monkeypatch):
    monkeypatch.undo()
    config = VARIANTS[variant]
    assert tuned_error(backend, config, random_batch(config, 3, 7, 5)) < 1e-5


def test_the_tuned_model_agrees_in_float64_without_padding(backend):
    config = VARIANTS["bart-like"]
    assert (
        tuned_error(backend, config, random_batch(config, 9, 8, 10, padded=False), "float64")
        < 1e-11
    )


@for_each_implementation()
def test_the_tuned_model_agrees_for_any_config(impl, config, sizes):
    """With padding in the middle of a row too, where a token's index is not its position."""
    batch = random_batch(config, *sizes)
    for side, padding in (("src", batch.src_padding), ("tgt", batch.tgt_padding)):
        if padding is not None:
            padding[0, 1:3] = True
            batch.arguments[f"{side}_padding"] = padding
    for dtype in ("float64",) if impl == "flax" else TOLERANCES:
        assert tuned_error(get_backend(impl), config, batch, dtype) < TOLERANCES[dtype].output


@pytest.mark.parametrize("source_rows", [[[1], [1], [0]], [[0], [0], [0]]])
def test_padding_may_lie_anywhere_and_hide_whole_rows(backend, source_rows):
    src = np.array([[0, 9, 2, 0, 5, 3, 8], [6, 1, 8, 2, 9, 4, 7], [3] * 7]) * source_rows
    tgt = np.array([[0, 0, 0, 0, 0], [0, 0, 8, 0, 2], [1, 6, 5, 4, 3]])
    for extra in ({}, {"tgt_positions": tgt + 1}):
        batch = Batch({"src": src, "tgt": tgt, **extra}, src == 0, tgt == 0)
        assert tuned_error(backend, TINY, batch) < 1e-5


@pytest.mark.parametrize("changes", [{"num_kv_heads": 2}, {"positions": "relative", "window": 5}])
@pytest.mark.parametrize("padded", [False, True])
def test_attention_in_blocks_agrees(backend, changes, padded, monkeypatch):
    monkeypatch.setattr(backend.module().fast.kernel, "_SCORES_PER_BLOCK", 100)
    monkeypatch.setattr(backend.module().fast.kernel, "_LEAST_QUERIES", 3)
    config = TINY.replace(num_encoder_layers=1, num_decoder_layers=1, **changes)
    assert tuned_error(backend, config, random_batch(config, 2, 23, 19, padded=padded)) < 1e-5


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_numpys_linear_maps_in_blocks_agree(rows, monkeypatch):
    monkeypatch.setattr(impl_numpy.fast.linear, "_OUTPUTS_PER_BLOCK", 5)
    assert tuned_error(get_backend("numpy"), TINY, random_batch(TINY, rows, 7, 5)) < 1e-5


def test_the_given_model_is_left_as_it_was(backend):
    weights, arguments = init_weights(TINY), backend.arrays(random_batch(TINY, 3, 7, 5).arguments)
    model = backend.build(TINY, weights)
    before = backend.numpy(model(**arguments))
    backend.module().optimize(model)(**arguments)
    assert np.array_equal(backend.numpy(model.trace(**arguments)["output"]), before)
    assert all(np.array_equal(weight, weights[name]) for name, weight in model.to_weights().items())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_tuned_model_can_be_copied_and_pickled(backend, clone):
    config = VARIANTS["bart-like"]
    tuned = load(config, backend.name).model
    arguments = backend.arrays(random_batch(config, 3, 7, 5).arguments)
    assert np.array_equal(clone(tuned)(**arguments), tuned(**arguments))


def test_a_tuned_model_is_not_tuned_again_and_says_how_to_trace_it(backend):
    tuned = load(TINY, backend.name).model
    assert backend.module().optimize(tuned) is tuned
    with pytest.raises(InputError, match="bfloat16"):
        backend.module().optimize(tuned, "bfloat16")
    for method in (tuned.trace, tuned.to_weights):
        with pytest.raises(InputError, match="optimize=False"):
            method()


def test_differentiating_a_tuned_model_says_to_pass_optimize_false():
    ids = np.ones((1, 4), int)
    in_torch, in_flax = (load(TINY, impl).model for impl in ("torch", "flax"))
    for attempt in (
        lambda: in_torch(torch.tensor(ids), torch.tensor(ids)).sum().backward(),
        lambda: torch.optim.Adam(in_torch.parameters()),
        in_torch.train,
        lambda: nnx.grad(lambda model: model(ids, ids).sum())(in_flax),
        lambda: jax.grad(lambda model: model(ids, ids).sum())(in_flax),
        lambda: jax.jit(lambda ids: in_flax(ids, ids))(ids),
    ):
        with pytest.raises(InputError, match="optimize=False"):
            attempt()


def test_a_tuned_pytorch_model_is_never_half_saved_or_half_converted():
    tuned = load(TINY).model
    assert tuned.to("cpu").float() is tuned
    for attempt in (
        tuned.state_dict,
        torch.nn.Sequential(tuned).state_dict,
        lambda: tuned.load_state_dict({}, strict=False),
        tuned.double,
        lambda: tuned.to("meta"),
    ):
        with pytest.raises(InputError, match="optimize=False"):
            attempt()


def test_a_tuned_pytorch_models_result_is_an_ordinary_tensor(tmp_path):
    ids = torch.ones(1, 4, dtype=torch.long)
    logits, head = load(TINY).model(ids, ids), torch.nn.Linear(41, 1)
    head(logits).sum().backward()
    assert head.weight.grad.any()
    torch.save(logits, tmp_path / "logits.pt")
    assert np.array_equal(torch.load(tmp_path / "logits.pt"), logits.numpy())
    assert torch.equal(copy.deepcopy(logits), logits)
    assert isinstance(torch.nn.Parameter(logits), torch.nn.Parameter)
    assert repr(logits).startswith("tensor(")
    assert f"{logits.mean():.2f}" == f"{logits.mean().item():.2f}"


@pytest.mark.slow
def test_an_edit_to_the_readable_layer_reaches_the_tuned_model_and_the_cache(backend, monkeypatch):
    config = VARIANTS["decoder"].replace(d_ff=7)  # a size that Flax has not compiled before
    layers, call = backend.module().layers, "forward" if backend.name == "torch" else "__call__"
    original = getattr(layers.DecoderLayer, call)
    monkeypatch.setattr(layers.DecoderLayer, call, lambda *given: original(*given) ** 2)
    ids = np.array([[5, 8, 9]])
    expected = backend.numpy(
        load(config, backend.name, optimize=False).model(tgt=backend.array(ids))
    )
    tuned = load(config, backend.name).model
    assert relative_error(backend.numpy(tuned(tgt=backend.array(ids))), expected) < 1e-5
    cached = BeamCache(backend, tuned, 1, 3).step(ids, np.arange(3)[None], ids < 0)
    assert relative_error(cached, expected[:, -1]) < 1e-5


def test_pytorch_takes_a_plain_route_without_its_private_operators(monkeypatch):
    def missing(*_):
        raise AttributeError

    monkeypatch.setattr(impl_torch.fast.onednn, "pack", missing)
    monkeypatch.setattr(impl_torch.fast.onednn, "works", impl_torch.fast.onednn.works.__wrapped__)
    assert tuned_error(get_backend("torch"), TINY, random_batch(TINY, 3, 7, 5)) < 1e-5


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_pytorch_agrees_on_whichever_route_many_rows_take(capability, monkeypatch):
    monkeypatch.setattr(impl_torch.fast.onednn, "_MANY_ROWS", 10)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert tuned_error(get_backend("torch"), TINY, random_batch(TINY, 3, 7, 5)) < 1e-5


def rounded_to(dtype, config):
    """Weights as a 16-bit checkpoint holds them, with a few very small ones."""
    weights = {name: x * 10.0 ** (-6 * (x > 0.3)) for name, x in init_weights(config).items()}
    return {name: x.astype(dtype).astype(np.float32) for name, x in weights.items()}


@pytest.mark.parametrize("works", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_pytorch_keeps_weights_in_16_bits_only_if_that_changes_nothing(dtype, works, monkeypatch):
    fbgemm = impl_torch.fast.fbgemm
    works = works and fbgemm.works()
    if not works:
        monkeypatch.setattr(fbgemm, "pack", lambda *_: torch.ops.quantized.no_such_operator())
        monkeypatch.setattr(fbgemm, "works", fbgemm.works.__wrapped__)
    config = TINY.replace(gated_feed_forward=True, num_kv_heads=2)
    weights, batch = rounded_to(dtype, config), random_batch(config, 3, 7, 5)
    tuned = impl_torch.optimize(impl_torch.Transformer.from_weights(config, weights))
    assert tuned.share_in_16_bits == (works and dtype != np.float32)
    exact = {name: x.astype(np.float64) for name, x in weights.items()}
    expected = impl_numpy.Transformer.from_weights(config, exact)(**batch.arguments)
    for model in (tuned, pickle.loads(pickle.dumps(tuned))):
        output = model(**get_backend("torch").arrays(batch.arguments)).numpy()
        assert step_error("output", output, expected, None, batch.tgt_padding) < 2e-6


def test_one_weight_that_16_bits_would_change_keeps_its_matrix_in_32():
    matrix = torch.ones(600, 600)
    assert impl_torch.fast.fbgemm.exact_scale([matrix]) == 1
    matrix[-1, -1] = 2**-10 + 2**-28  # rounding would move it by 3.7e-9
    assert impl_torch.fast.fbgemm.exact_scale([matrix]) is None


def test_flax_packs_on_the_device_where_that_is_not_the_cpu(monkeypatch):
    monkeypatch.setattr(impl_flax.fast.packing, "_is_on_cpu", lambda _: False)
    assert tuned_error(get_backend("flax"), TINY, random_batch(TINY, 3, 7, 5)) < 1e-5


@pytest.mark.parametrize("little_work", [0, 1 << 21])
@pytest.mark.slow
def test_flax_compiles_nothing_for_a_length_that_is_near_an_earlier_one(little_work, monkeypatch):
    monkeypatch.setattr(impl_flax.fast.model, "PACKS_FROM", little_work)
    tuned = load(TINY.replace(num_encoder_layers=1, num_decoder_layers=1, d_ff=5), "flax").model
    counts = []
    for length in (33, 34, 39):
        ids = jax.device_put(np.ones((1, length), np.int32))
        with compilations() as seen:
            assert tuned(ids, ids).shape == (1, length, 41)
        counts.append(len(seen))
    assert counts[0] > 0 == counts[1] == counts[2]


def test_bfloat16_is_close_but_does_not_agree(backend):
    batch = random_batch(TINY, 3, 7, 5)
    if backend.name == "numpy":
        with pytest.raises(InputError, match="bfloat16"):
            tuned_error(backend, TINY, batch, products="bfloat16")
    else:
        assert 1e-4 < tuned_error(backend, TINY, batch, products="bfloat16") < 3e-2


@pytest.mark.slow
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

    tuned = impl_flax.optimize(impl_flax.Transformer.from_weights(config, weights))
    packing = impl_flax.fast.packing.Packing(impl_flax.create_padding_mask(src))
    mask = impl_flax.fast.packing.PackedMask(packing.alignment, packing.alignment, causal=False)
    layer = jax.jit(lambda *arguments: tuned.encoder.layers[0](*arguments))
    compiled = layer.lower(np.zeros((1, length, 24), "f"), mask, src).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < one_heads_scores / 3

    tuned = impl_torch.optimize(impl_torch.Transformer.from_weights(config, weights))
    with torch.profiler.profile(profile_memory=True) as profile:
        tuned(torch.tensor(src))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < one_heads_scores / 3
