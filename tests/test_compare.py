import pytest
import torch

import impl_flax.fast.packing
import impl_numpy.fast.packing
import impl_torch.fast.packing
from impl_numpy.cache import Cache
from tests.support import TINY, run_cli
from triptych import InputError, compare, init_weights

SIZES = ("--batch-size", 3, "--src-len", 7, "--tgt-len", 5)


def test_the_three_agree_and_the_json_stands_alone():
    run = run_cli("compare", "tiny", "--json", *SIZES)
    assert (run.status, run.json["ok"]) == (0, True)
    assert "Running Flax" in run.err
    assert list(run.json["implementations"]) == ["torch", "flax", "numpy"]
    for outcome in run.json["implementations"].values():
        assert outcome["parameters"] == sum(x.size for x in init_weights(TINY).values())
        assert outcome["output_shape"] == [3, 5, 41]
        assert 0 < outcome["error"] < 1e-5


@pytest.mark.parametrize("fault", [torch.nn.functional.gelu, lambda x: x * torch.nan])
def test_a_planted_fault_is_named_at_its_first_step(monkeypatch, fault):
    monkeypatch.setitem(impl_torch.layers.ACTIVATIONS, "relu", fault)
    run = run_cli("compare", "tiny", *SIZES)
    assert run.status == 1
    assert "PyTorch disagrees, first at encoder.layers.0.feed_forward.activation" in run.out
    assert "Flax disagrees" not in run.out
    assert max(map(len, run.out.splitlines())) <= 80


def test_a_tuned_path_that_was_left_out_of_an_edit_is_found(monkeypatch):
    def optimize_as_before(model):
        stale = model.config.replace(layer_norm_eps=0.01)
        return optimize(impl_torch.Transformer.from_weights(stale, model.to_weights()))

    optimize = impl_torch.optimize
    monkeypatch.setattr(impl_torch, "optimize", optimize_as_before)
    run = run_cli("compare", "tiny", *SIZES)
    assert run.status == 1
    assert run.out.startswith("PyTorch disagrees, first at tuned output")


def test_a_fault_in_the_cache_alone_is_found(monkeypatch):
    def step_at_position_zero(self, tokens, positions, *rest):
        return step(self, tokens, positions * 0, *rest)

    step = Cache.step
    monkeypatch.setattr(Cache, "step", step_at_position_zero)
    outcomes = run_cli("compare", "tiny", "--json", *SIZES).json["implementations"]
    assert [x["first_divergence"] for x in outcomes.values()] == [None, None, "cached output"]


def test_a_fault_in_taking_the_padding_out_is_found_however_small_the_batch(monkeypatch):
    for impl in (impl_torch, impl_flax, impl_numpy):
        packing = impl.fast.packing.Packing
        monkeypatch.setattr(packing, "unpack", lambda *x, f=packing.unpack: f(*x) * 1.001)
    outcomes = run_cli("compare", "tiny", "--json", *SIZES).json["implementations"]
    assert [x["first_divergence"] for x in outcomes.values()] == ["tuned output"] * 3


def test_the_masks_are_those_that_the_model_applies_and_the_reference_is_not_their_judge(
    monkeypatch,
):
    monkeypatch.setattr(impl_numpy.model, "hide_future", lambda padding: padding)
    right = impl_torch.model.padding_mask
    monkeypatch.setattr(impl_torch.model, "padding_mask", lambda *x: right(*x) & False)
    run = run_cli("compare", "tiny", "--json", *SIZES)
    assert [x["masks_equal"] for x in run.json["implementations"].values()] == [False, True, False]
    assert (run.status, run.json["implementations"]["torch"]["first_divergence"]) == (1, "masks")


def test_a_checkpoint_is_compared_on_text(checkpoints):
    run = run_cli("compare", checkpoints["bart"], "--text", "Two [b]\x1b dogs")
    assert run.status == 0
    assert "real weights" in run.out
    assert "The likeliest next token" in run.out
    assert "\x1b" not in run.out


@pytest.mark.parametrize(
    "arguments",
    [("--set", "d_model=1048576"), ("--batch-size", 10**9), ("--set", "d_ff=10000000000")],
)
def test_a_comparison_that_cannot_fit_is_refused_with_its_size(arguments):
    run_cli("compare", "base", *arguments).assert_refused("needs about", "B of memory")


def test_bad_arguments(checkpoints):
    run_cli("compare", "tiny", "--dtype", "float16").assert_refused("float16")
    run_cli("compare", "tiny", "--text", "Hello").assert_refused("no tokenizer")
    run_cli("compare", checkpoints["bart"], "--text", "z" * 200).assert_refused("202 tokens", "96")
    with pytest.raises(InputError, match="one or the other"):
        compare(checkpoints["bart"], text="Hello", src_len=3)
