"""The sentences that end a race."""

import pytest

from tests.benchmarking.support import entry, race, results
from triptych.benchmarking.merging import pooled
from triptych.benchmarking.verdict import verdict


def steady(name, seconds, first=None, **fields):
    times = [seconds * x for x in (0.98, 0.99, 1, 1.01, 1.02)]
    return entry(name, *times, first_call_seconds=first or seconds, **fields)


@pytest.mark.parametrize(
    ("rounds", "ending"),
    [
        ([1.3, 1.4, 1.5, 1.6, 1.7], "which exceeds the noise."),
        ([0.5, 0.6, 1.5, 1.6, 1.7], "which is within the noise."),
        ([1.4, 1.5, 1.6], "but it takes 4 rounds to tell that from noise."),
    ],
)
def test_it_says_which_is_fastest_by_how_much_and_how_surely(rounds, ending):
    run = race(steady("c", 9), entry("b", *rounds), steady("a", 1))
    assert verdict(run) == f"a is the fastest: 1.50× as fast as b, {ending}"
    assert " ".join(str(results(run)).split()).endswith(ending)


def test_many_calls_in_one_turn_are_one_piece_of_evidence():
    pair = [entry(name, *[x] * 100, round_seconds=[x]) for name, x in (("a", 1), ("b", 2))]
    assert "takes 4 rounds" in verdict(race(*pair))


def test_over_several_runs_it_counts_the_runs_that_were_won():
    runs = [race(entry("a", 1), entry("b", time)) for time in (2, 0.9, 1.5)]
    assert verdict(pooled(runs)).endswith("1.50× as fast as b, and ahead in 2 of 3 runs.")


@pytest.mark.parametrize(
    ("seconds", "outcome"),
    [
        (1.5, "pays after about 21 calls"),  # 12 + 20 × 1.5 = 21 × 2
        (1.99, "would pay after about 1,000 calls, but its gain may be noise"),
        (2.5, "never pays"),
    ],
)
def test_it_says_when_compiling_pays(seconds, outcome):
    compiled = steady("torch-compiled", seconds, first=12)
    text = verdict(race(steady("torch-written", 2), compiled, steady("numpy-tuned", 1)))
    assert text.endswith(f"Against torch-written, torch.compile {outcome}.")


def test_a_winner_that_starts_slowly_must_catch_up_with_all_the_others():
    run = race(steady("flax", 1, first=8), steady("near", 1.5, first=7), steady("far", 2))
    ending = "Its first call takes 8.00 s, so in total time it leads only after about 7 calls."
    assert verdict(run).endswith(ending)


def test_the_same_number_of_calls_is_not_given_twice():
    run = race(steady("torch-written", 2), steady("torch-compiled", 1.5, first=12))
    assert verdict(run).count("about 21 calls") == 1


def test_a_win_in_less_precision_is_told_apart():
    text = verdict(race(steady("a", 2), steady("b", 3), steady("int8", 1, reduced_precision=True)))
    assert text.startswith("a is the fastest in float32: 1.50× as fast as b, which exceeds")
    assert "In less precision, int8 is 2.00× as fast as a" in text


def test_nobody_wins_alone():
    assert verdict(race(steady("a", 1), entry("b", status="failed"))) == ""
