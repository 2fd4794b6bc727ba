import math

import pytest
from matplotlib.figure import Figure

from tests.benchmarking.support import race, steady
from tests.page.support import MARKUP, parse, write_run
from tests.support import ROOT
from triptych.benchmarking import load_results
from triptych.page import charts
from triptych.page.runs import read_run, thinned
from triptych.page.speed import grouped, name_the_fastest
from triptych_specs.errors import InputError


def test_every_error_is_drawn_below_the_tolerance_and_named(page, full_report):
    charts.draw_errors(axes := Figure().subplots(), full_report.comparison)
    [limits] = (x.get_data().values for x in axes.patches if x.get_label() == "tolerance")
    assert len(limits) == 2 * (1 + 2) + 1  # an embedding and two layers in each stack; the output
    lines = {line.get_label(): line.get_ydata() for line in axes.lines}
    for label in ("PyTorch", "Flax", "NumPy"):
        assert all(lines[label] < limits)
    assert math.isclose(lines["Flax"][-1], full_report.comparison.implementations["flax"].error)
    notes = [title.text for title in page.one("#agreement").one(".chart").all("title")]
    assert len(notes) == 3 * len(limits)
    assert notes[1].startswith("PyTorch, encoder.layers.0: ")


def test_speed_has_its_hardware_and_its_contestants_fastest_first(page):
    speed = page.one("#speed")
    assert "Abacus 9" in speed.text
    bars, lines = ([x.text for x in chart.all("text")] for chart in speed.all(".chart"))
    first = bars.index(MARKUP)
    assert bars[first : first + 4] == [MARKUP, "slow one", "very slow one", "wrong one"]
    assert bars[first + 4 : first + 8] == ["2", "0.5", "0.02", "wrong"]
    assert "growing" in lines
    assert f"{MARKUP} is 4.00× as fast as slow one" in speed.text


def test_training_has_its_hardware_and_figures(page):
    words = page.one("#training").words
    assert "2,000 steps in Flax, 200 s at 500 tokens a second, validation BLEU 31.2." in words
    assert f"Hardware: Slide rule {MARKUP}" in words


def test_a_run_that_train_wrote_is_read():
    run = read_run(ROOT / "tests" / "training" / "run_v1")
    assert [step for step, _ in run.points("loss")] == [1, 2, 3, 4]


def test_any_name_of_a_run_is_in_the_legend(tmp_path):
    run = read_run(write_run(tmp_path / "_$x$", [{"step": 1, "loss": 2}]))
    assert "_$x$" in parse(charts.chart(charts.draw_losses, [run], 6, 3)).text


def test_the_projects_own_results_are_grouped_with_generating_first():
    groups = grouped(load_results(ROOT / "benchmarks" / "results"))
    assert list(groups)[:3] == ["Generating", "A forward pass", "A training step"]
    assert {"greedy_batch", "llama_single"} <= {x.name for x, *_ in groups["Generating"]}


def test_a_group_of_workloads_counts_only_the_wins_that_exceed_the_noise():
    cards = [[race(steady("a-tuned", 1), steady("b-tuned", x))] for x in (2, 3, 1.01)]
    sentence = "Of 3 workloads, a is the fastest in 2; it is too close to call in 1."
    assert name_the_fastest(cards) == sentence


def test_a_long_run_is_drawn_as_means_of_neighbouring_steps(tmp_path):
    run = write_run(tmp_path / "run", [{"step": n, "loss": n % 2} for n in range(600)])
    points = thinned(read_run(run).points("loss"))
    assert points == [(n + 0.5, 0.5) for n in range(0, 600, 2)]


def test_half_a_line_is_skipped_at_the_end_of_a_run_and_refused_elsewhere(tmp_path):
    whole, half = '{"step": 1, "loss": 2.0}\n', '{"step": 2, "lo'
    (tmp_path / "metrics.jsonl").write_text(whole + half)
    assert read_run(tmp_path).points("loss") == [(1, 2)]
    (tmp_path / "metrics.jsonl").write_text(f"{whole}{half}\n{whole}")
    with pytest.raises(InputError, match="line 2"):
        read_run(tmp_path)
