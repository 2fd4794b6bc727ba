"""`triptych count --memory`."""

import pytest
import torch

import impl_torch
import triptych
from tests.support import TINY, run_cli
from triptych.counting.fitting import parse_bytes
from triptych.models.costs.training import Setup


@pytest.mark.parametrize(
    ("size", "expected"),
    [("16GB", 16 * 10**9), ("16 GiB", 2**34), ("1.5tb", 15 * 10**11), ("8G", 8 * 10**9), (7, 7)],
)
def test_sizes_are_decimal_unless_they_say_otherwise(size, expected):
    assert parse_bytes(size) == expected


@pytest.mark.parametrize("size", ["16", "", "lots", "-1GB", "0GB", "16 GBs"])
def test_what_is_no_size_is_refused(size):
    run_cli("count", "tiny", f"--memory={size}").assert_refused("memory")


@pytest.mark.parametrize("use", ["inference", "training"])
def test_the_largest_batch_fits_and_one_more_row_does_not(use):
    run = run_cli("count", "tiny", "--memory=20MB", "--src-len=9", "--tgt-len=7", "--json")
    for dtype, largest in run.json["fits"]["largest_batch"].items():
        fitting, more = (
            Setup().peak_bytes((TINY, largest[use] + n, 9, 7), dtype)[use] for n in (0, 1)
        )
        assert fitting <= 20_000_000 < more


def test_training_needs_room_for_four_copies_of_the_weights():
    # The base model's weights are 252 MB in float32.
    largest = triptych.count("base", memory="1GB").largest_batch["float32"]
    assert largest["training"] == 0 < largest["inference"]
    assert "none" in run_cli("count", "base", "--memory=1GB").out


def test_count_reports_the_activations_which_grow_with_the_batch():
    one, four = (triptych.count("tiny", batch_size=n).to_dict() for n in (1, 4))
    assert four["activations"]["total"] == 4 * one["activations"]["total"]
    assert four["activations"]["total"] == four["memory"]["float32"]["activations"]


def test_mixed_precision_holds_what_adam_on_master_weights_holds():
    weights = list(impl_torch.Transformer(TINY).bfloat16().parameters())
    masters = [weight.detach().float() for weight in weights]
    for master in masters:
        master.grad = torch.zeros_like(master)
    optimizer = torch.optim.Adam(masters)
    optimizer.step()
    moments = [x for state in optimizer.state.values() for x in state.values() if x.ndim]

    memory = triptych.count(TINY, mixed_precision=True).memory
    held = {"weights": weights, "master_weights": masters, "adam_state": moments}
    for use, tensors in held.items():
        assert memory["bfloat16"][use] == sum(tensor.nbytes for tensor in tensors)
    assert memory["float32"] == triptych.count(TINY).memory["float32"]


GPT3 = TINY.replace(
    num_encoder_layers=0,
    num_decoder_layers=96,
    d_model=12288,
    num_heads=96,
    d_ff=49152,
    tgt_vocab_size=50257,
    max_len=2048,
)


def test_sharding_divides_sixteen_bytes_a_parameter_between_the_devices():
    result = triptych.count(GPT3, mixed_precision=True, devices=64)
    held = result.memory["bfloat16"]
    state = sum(held[use] for use in ("weights", "gradients", "adam_state", "master_weights"))
    assert state == pytest.approx(16 * result.parameters.total / 64, abs=4)
    assert held["gathered_weights"] == pytest.approx(2 * 12 * 12288**2, rel=1e-3)


def test_when_nothing_fits_it_says_how_many_devices_would_do():
    def count(**setup):
        return triptych.count(GPT3, tgt_len=2048, memory="80GB", only="memory", **setup)

    alone, sparing = count(), {"recompute": True, "fused_attention": True}
    needed = alone.devices_needed["bfloat16"]
    assert needed["training"] is None
    fewest = needed["training_fused_recomputed"]
    batches = [count(devices=n, **sparing).largest_batch["bfloat16"] for n in (fewest - 1, fewest)]
    assert [batch["training"] > 0 for batch in batches] == [False, True]
    assert (str(fewest) in str(alone).split(), "There is none" in str(alone)) == (True, True)


def test_one_table_can_be_had_alone():
    out = run_cli("count", "tiny", "--only", "flops").out
    assert ["FLOPs" in out, "Shapes" in out, "Memory" in out] == [True, False, False]
    run_cli("count", "tiny", "--only", "speed").assert_refused("speed", "shapes")
    run_cli("count", "tiny", "--devices", 0).assert_refused("devices", "at least 1")
