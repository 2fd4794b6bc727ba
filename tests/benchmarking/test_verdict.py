"""The answers: between frameworks, along a sweep, and between two runs. All times are made up."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from tests.benchmarking.support import entry, race, results, steady
from tests.support import run_cli
from triptych.benchmarking import plot_results
from triptych.benchmarking.ratios import ratio
from triptych.benchmarking.sweeps import crossovers
from triptych.benchmarking.verdict import leader, verdict


def test_it_compares_each_frameworks_best_and_not_the_top_two_rows():
    times = {"torch-tuned": 1, "torch-written": 1.01, "flax-written": 2, "flax-tuned": 3}
    run = race(*(steady(name, time) for name, time in times.items()))
    answer = "torch (tuned) is the fastest: 2.00× (1.94 to 2.06) as fast as flax (written)."
    assert (verdict(run), leader(run)) == ([answer], "torch")
    assert " ".join(str(results(run)).split()).startswith(f"A title {answer}")


@pytest.mark.parametrize(
    ("rounds", "answer"),
    [
        ([1.3, 1.4, 1.5, 1.6, 1.7], "a (tuned) is the fastest: 1.50× (1.30 to 1.70)"),
        ([0.5, 0.6, 1.5, 1.6, 1.7], "Too close to call: a (tuned) is 1.50× (0.50 to 1.70)"),
        ([1.4, 1.6], "It takes 4 rounds to tell a lead from noise: a (tuned) is 1.50×"),
    ],
)
def test_it_says_how_surely(rounds, answer):
    run = race(entry("b", *rounds, kind="tuned"), steady("a-tuned", 1))
    assert verdict(run)[0] == f"{answer} as fast as b."
    assert (leader(run) is not None) == ("fastest" in answer)


def test_a_lead_is_claimed_only_where_the_rank_test_finds_one():
    random, claims = np.random.default_rng(0), []
    for rounds in [4, 5, 7, 12] * 25:
        a, b = random.lognormal([[0], [0.15]], 0.1, (2, rounds))
        claims.append(ratio(entry("b", *b), entry("a", *a)).sign != 0)
        p = mannwhitneyu(a, b, method="exact").pvalue
        assert p < 0.05 if claims[-1] else p > 0.02
    assert 20 < sum(claims) < 80


def test_many_calls_in_one_turn_are_one_piece_of_evidence():
    a, b = (entry(name, *[x] * 100, round_seconds=[x]) for name, x in (("a", 1), ("b", 2)))
    assert ratio(b, a).interval is None


def test_one_that_lost_any_of_several_runs_is_not_the_fastest():
    a, b = (
        steady("a-tuned", 1, run_seconds=[1, 1, 1]),
        steady("b-tuned", 2, run_seconds=[2, 0.9, 2]),
    )
    assert verdict(race(a, b))[0].startswith("Too close to call: a (tuned) is 2.00× (0.90 to ")


def test_it_gives_each_frameworks_memory_and_start():
    flax = steady("flax-tuned", 1, peak_bytes=4 * 10**8, first_result_seconds=9)
    numpy = steady("numpy-tuned", 2, peak_bytes=10**8, first_result_seconds=3)
    assert verdict(race(flax, numpy))[1:] == [
        "Peak memory: numpy 100 MB, flax 400 MB.",
        "Time to the first result: numpy 3.00 s, flax 9.00 s.",
        # 9 + 6 × 1 = 3 + 6 × 2
        "With its start counted, flax (tuned) overtakes numpy (tuned) after about 7 calls.",
    ]


@pytest.mark.parametrize(
    ("seconds", "outcome"),
    [
        (1.5, "pays after about 21 calls"),  # 12 + 20 × 1.5 = 21 × 2
        (1.99, "gains nothing that can be told from noise"),
        (2.5, "never pays"),
    ],
)
def test_it_says_when_compiling_pays(seconds, outcome):
    compiled = steady("torch-compiled", seconds, first=12)
    run = race(steady("torch-written", 2), compiled, steady("numpy-tuned", 1))
    assert verdict(run)[-1] == f"Compiling torch (written) {outcome}."


def test_peers_and_less_precision_stand_apart_from_the_frameworks():
    times = {"torch-tuned": 2, "flax-tuned": 4, "flax-bfloat16": 1, "peer": 0.5}
    first, second = verdict(race(*(steady(name, time) for name, time in times.items())))
    assert first.startswith("torch (tuned) is the fastest: 2.00×")
    assert second.startswith("torch (tuned) is 0.25× (0.24 to 0.26) as fast as peer, and 0.50×")


def test_nobody_wins_alone():
    assert verdict(race(steady("a", 1), entry("b", status="failed"))) == []


def sweep(**times):
    """Over batch 1, 8, 64 and so on."""
    return [
        race(
            *(steady(f"{x}-tuned", time) for x, time in zip(times, row, strict=True)),
            title=f"mine, batch {8**n} × length 5",
            point={"batch": 8**n, "length": 5},
        )
        for n, row in enumerate(zip(*times.values(), strict=True))
    ]


def test_a_crossover_spans_the_sizes_that_are_too_close_to_call():
    run = results(*sweep(numpy=[1, 4, 16], flax=[2, 4.02, 8], torch=[9, 9, 99]))
    text = " ".join(str(run).split())
    assert "flax overtakes numpy between batch 1 and 64, at length 5." in text
    assert "batch 8, length 5 too close" in text
    assert [x["between"] for x in run.to_dict()["crossovers"]] == [[1, 64]]
    (shaded,) = plot_results(run).axes[0].patches
    assert (shaded.get_x(), shaded.get_width()) == (1, 63)


def test_a_flip_behind_the_leader_counts_and_one_within_the_noise_does_not():
    (found,) = crossovers(sweep(numpy=[1, 1], flax=[2, 4], torch=[3, 3]))
    assert (found.faster_below, found.faster_above) == ("flax", "torch")
    assert not list(crossovers(sweep(flax=[1, 1.01], torch=[2, 1])))


@pytest.mark.parametrize(
    ("seconds", "pace", "outcome"),
    [
        (0.5, 1, "faster"),
        (1.5, 1, "slower"),
        (1.07, 1, "within noise"),
        (1.5, 1.5, "within noise"),  # the whole machine has slowed down
    ],
)
def test_two_runs_differ_only_by_more_than_the_noise_and_the_drift(seconds, pace, outcome):
    before = results(race(steady("a", 1), pace_seconds=1))
    (change,) = results(race(steady("a", seconds), pace_seconds=pace)).compare(before).changes
    assert (change.speed.value, change.outcome) == (1 / seconds, outcome)


def test_the_command_compares_stored_runs_and_says_what_else_differs(tmp_path):
    before = results(
        race(steady("a", 2, peak_bytes=4), steady("b", 1)), race(steady("a", 1), title="Gone")
    )
    after = results(
        race(steady("a", 1, peak_bytes=5), entry("b", status="failed")), race(title="New")
    )
    after.machine = after.machine.model_copy(update={"versions": {"python": "3.12.0"}})
    for name, run in {"before": before, "after": after}.items():
        (tmp_path / f"{name}.json").write_text(run.model_dump_json())
    run = run_cli("bench", tmp_path / "after.json", "--compare", tmp_path / "before.json")
    text = " ".join(run.out.split())
    assert text.startswith("Against the earlier run: 1 faster, 1 not judged.")
    assert "python was 3.11.7, and is 3.12.0. Only the later run has New." in text
    assert "a 2.00 s 1.00 s 2.00× 1.85-2.16 faster +25%" in text
