"""The one error rule."""

import math

import ml_dtypes
import numpy as np
import pytest

from triptych.verify.agreement import relative_error, step_error

HUGE_PLACES = {
    "token": (np.s_[0], 5000.0),
    "two tokens of three": (np.s_[:2], 500.0),
    "channel": (np.s_[:, 0], 24_000.0),
    "fill": (np.s_[:, :12], -1e9),
    "old fill": (np.s_[:, :12], -1e4),
}


@pytest.mark.parametrize(("place", "value"), HUGE_PLACES.values(), ids=HUGE_PLACES)
def test_a_huge_value_in_one_place_hides_no_error_in_another(place, value):
    reference = np.full((3, 16), 2.5)
    reference[place] = value
    actual = reference.copy()
    actual[2, 15] *= 1.02
    assert relative_error(actual, reference) == pytest.approx(0.02)
    assert relative_error(reference * (1 + 1e-7), reference) == pytest.approx(1e-7)


def test_a_token_of_zeros_is_held_against_the_others():
    reference = np.array([[2.0], [0.0], [3.0]])
    assert relative_error(reference + 1e-8, reference) == pytest.approx(1e-8 / 0.2)


def test_a_small_probability_is_held_against_the_largest():
    reference = np.array([1 - 3e-9, 1e-9, 1e-9, 1e-9])
    assert relative_error(reference + 1e-9, reference) == pytest.approx(1e-9)


@pytest.mark.parametrize(
    ("dtype", "large"),
    [("int64", 2**62), ("uint8", 200), ("float32", 128_001), (ml_dtypes.bfloat16, 250)],
)
def test_whole_numbers_are_exact(dtype, large):
    ids = np.array([3, 7, large], dtype)
    assert relative_error(ids, ids) == 0
    assert relative_error(np.array([3, 7, large + 1], dtype), ids) == math.inf


def test_booleans_are_exact_and_floats_that_are_whole_by_their_size_are_not():
    assert relative_error(np.array([True, False]), np.array([True, True])) == math.inf
    assert relative_error(np.array(9e6 + 1, "float32"), np.array(9e6, "float32")) < 2e-7


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_nan_or_infinity_on_either_side_fails(broken):
    good, bad = np.array([0.5, 1.5]), np.array([0.5, broken])
    assert {relative_error(*pair) for pair in [(good, bad), (bad, good), (bad, bad)]} == {math.inf}


def test_padding_does_not_count():
    reference = np.full((1, 3, 4), 2.5)
    actual = reference + np.array([0, 0, 0.25])[:, None]
    assert step_error("decoder", actual, reference, None, np.zeros((1, 3), bool)) == 0.1
    assert step_error("decoder", actual, reference, None, np.array([[0, 0, 1]], bool)) == 0
