import tracemalloc

import pytest
import torch

import impl_torch
from tests.support import TINY, run_cli
from triptych import InputError, compare, init_weights
from triptych.sizing import needs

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


def test_a_planted_fault_in_the_masks_is_found(monkeypatch):
    right = impl_torch.create_masks
    monkeypatch.setattr(impl_torch, "create_masks", lambda src, tgt, *_: right(src, tgt, 0, 0))
    run = run_cli("compare", "tiny", "--set", "src_pad_id=4", "--json", *SIZES)
    assert run.json["implementations"]["torch"]["first_divergence"] == "masks"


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


def test_the_memory_estimate_covers_what_numpy_allocates(monkeypatch):
    monkeypatch.setattr(needs, "_FRAMEWORKS", 0)
    monkeypatch.setitem(compare.__wrapped__.__globals__, "IMPLEMENTATIONS", ["numpy"])
    config = TINY.replace(d_model=256, d_ff=1024)
    tracemalloc.start()
    compare(config, batch_size=8, src_len=64, tgt_len=60)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < needs.bytes_to_compare(config, 8, 64, 60, "float32") < 2 * peak


def test_bad_arguments(checkpoints):
    run_cli("compare", "tiny", "--dtype", "float16").assert_refused("float16")
    run_cli("compare", "tiny", "--text", "Hello").assert_refused("no tokenizer")
    run_cli("compare", checkpoints["bart"], "--text", "z" * 200).assert_refused("202 tokens", "96")
    with pytest.raises(InputError, match="one or the other"):
        compare(checkpoints["bart"], text="Hello", src_len=3)
