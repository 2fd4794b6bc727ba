"""`triptych count --memory`."""

import pytest

import triptych
from tests.support import TINY, run_cli
from triptych.counting.fitting import parse_bytes, peak_bytes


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
        fitting, more = (peak_bytes(TINY, largest[use] + n, 9, 7, dtype)[use] for n in (0, 1))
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
