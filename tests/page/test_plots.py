import re

import pytest

from tests.page.support import MARKUP, write_run
from tests.support import ROOT
from triptych.page.charts import Axis
from triptych.page.runs import read_training
from triptych.page.speed import name_the_fastest, read_speed
from triptych_specs.errors import InputError


def test_a_log_axis_gives_each_decade_the_same_room_and_keeps_the_rest_at_its_ends():
    axis = Axis("", 1e-8, 1e-4, {}, is_log=True)
    assert [axis.place(x) for x in (0, 1e-7, 1e-6, float("inf"))] == [0, 25, 50, 100]


def test_every_error_is_drawn_below_the_tolerance(page):
    chart = page.one("#agreement").one(".chart")
    [limit] = chart.all(".limit")
    limits = [float(point.split(",")[1]) for point in limit.attributes["points"].split()][::2]
    assert len(limits) == 2 * (1 + 2) + 1  # an embedding and two layers in each stack; the output
    for impl in ("torch", "flax", "numpy"):
        dots = [dot for dot in chart.all("circle") if dot.attributes["class"] == impl]
        for dot, from_the_top in zip(dots, limits, strict=True):
            assert float(dot.attributes["cy"][:-1]) > from_the_top


def test_speed_has_its_hardware_and_bars_in_proportion_fastest_first(page):
    speed = page.one("#speed")
    assert "Abacus 9" in speed.text
    bars = speed.one(".bars")
    assert [x.text for x in bars.all("span")] == [MARKUP, "slow one", "very slow one", "wrong one"]
    assert [x.text for x in bars.all("strong")] == ["500 ms", "2.00 s", "50.00 s", "wrong"]
    widths = [float(re.findall(r"[\d.]+", x.attributes["style"])[0]) for x in bars.all("i")]
    assert widths == [widths[0], 4 * widths[0], 100, 0]
    assert speed.one(".answer").text.startswith(
        f"{MARKUP} is the fastest: 4.00× as fast as slow one"
    )
    assert "growing at 4,000: 16 MB" in speed.text


def test_training_has_its_hardware_and_figures(page):
    words = page.one("#training").words
    assert "2,000 steps in Flax, 200 s at 500 tokens a second, validation BLEU 31.2." in words
    assert f"Hardware: Slide rule {MARKUP}" in words


def test_a_run_that_train_wrote_is_read():
    training = read_training([ROOT / "tests" / "training" / "run_v1"])
    assert [step for step, _ in training.loss.series[0].points] == [1, 2, 3, 4]


def test_a_validation_curve_is_promised_only_where_a_run_has_one(page, tmp_path):
    assert "and on the validation set" in page.one("#training").words
    assert not read_training([write_run(tmp_path / "run", [{"step": 1, "loss": 2}])]).is_validated


def test_the_projects_own_results_are_grouped_with_generating_first():
    groups = read_speed(ROOT / "benchmarks" / "results").groups
    assert list(groups) == ["Generating", "A forward pass", "A training step", "Memory"]
    assert {"greedy_single", "beam_search"} < {x.race.name for x in groups["Generating"]}


def test_a_group_of_workloads_names_the_fastest_in_a_sentence(benchmark_file):
    [panel] = read_speed(benchmark_file).groups["A forward pass"]
    assert name_the_fastest([panel, panel]) == f"{MARKUP} has the lowest time in 2 of 2 workloads."


def test_a_long_run_is_drawn_as_means_of_neighbouring_steps(tmp_path):
    run = write_run(tmp_path / "run", [{"step": n, "loss": n % 2} for n in range(600)])
    points = read_training([run]).loss.series[0].points
    assert points == [(n + 0.5, 0.5) for n in range(0, 600, 2)]


def test_half_a_line_is_skipped_at_the_end_of_a_run_and_refused_elsewhere(tmp_path):
    whole, half = '{"step": 1, "loss": 2.0}\n', '{"step": 2, "lo'
    (tmp_path / "metrics.jsonl").write_text(whole + half)
    assert read_training([tmp_path]).loss.series[0].points == [(1, 2)]
    (tmp_path / "metrics.jsonl").write_text(f"{whole}{half}\n{whole}")
    with pytest.raises(InputError, match="line 2"):
        read_training([tmp_path])
