"""The JSON, the tables and the plot."""

import io
import json
from pathlib import Path

import pytest

from tests.benchmarking.support import entry, race, results
from triptych.benchmarking import load_results, plot_results
from triptych.benchmarking.tables import markdown
from triptych_specs.errors import InputError

SAMPLE = Path(__file__).with_name("results_v1.json")


def test_version_1_still_loads_and_gives_its_statistics():
    first = load_results(SAMPLE).to_dict()["workloads"][0]["entries"][0]
    assert (first["median_seconds"], first["quartile_seconds"]) == (0.3, pytest.approx([0.2, 0.4]))
    assert (first["flops_per_second"], first["share_of_matmul"]) == pytest.approx((40e9, 0.4))


def test_the_table_shows_figures_and_absences():
    text = " ".join(str(load_results(SAMPLE)).split())
    assert "PyTorch, tuned 300 ms 67% 2.50 s 500 MB 40 40% 3e-07" in text
    assert "CTranslate2: not installed (no module named ctranslate2)" in text
    assert "would be 4.00× the fastest peer" in text
    assert "fast._multiply 90%" in text
    assert "twice as fast" not in text


def test_markdown_has_the_same_figures():
    text = markdown(load_results(SAMPLE))
    assert "| PyTorch, tuned | 300 ms | 67% | 2.50 s | 500 MB | 40 | 40% | 3e-07 |" in text
    assert "twice as fast" not in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format_version 2"),
        ({"machine": {}}, "machine.cpu"),
        ({"workloads": [{"name": 1}]}, "workloads.0.name"),
    ],
)
def test_a_file_that_is_not_valid_is_refused_in_one_line(tmp_path, change, message):
    path = tmp_path / "bench.json"
    path.write_text(json.dumps(json.loads(SAMPLE.read_bytes()) | change))
    with pytest.raises(InputError, match=message) as refusal:
        load_results(path)
    assert "\n" not in str(refusal.value)


def test_only_a_wrong_output_makes_a_run_not_ok():
    assert results(race(entry("nn", status="failed"), entry("x", status="not installed"))).ok
    assert not results(race(entry("nn", status="wrong"))).ok


def test_the_plot_has_a_panel_for_each_workload_with_the_measured_values():
    times = race(entry("nn", 0.4), entry("gone", status="failed"), entry("torch-tuned", 0.1, 0.3))
    peaks = race(entry("torch-tuned", peak_bytes=2 * 10**9), measure="peak memory")
    growth = [entry("numpy-tuned", length=n, call_bytes=n * 10**6) for n in (2, 4)]
    everything = results(times, peaks, race(*growth, measure="memory by length"))
    first, second, third = plot_results(everything).axes
    assert [bar.get_width() for bar in first.patches] == pytest.approx([0.2, 0.4, 0])
    assert [text.get_text() for text in first.texts] == ["200 ms", "400 ms", "failed"]
    assert [bar.get_width() for bar in second.patches] == [2]
    assert third.lines[0].get_xydata().tolist() == [[2, 2], [4, 4]]


def test_a_users_text_stays_text():
    odd = results(race(entry("nn", 1, label="a|b"), title="[red]$\\nope$ <b>\x1b[2J"))
    assert "[red]$\\nope$ <b>\\x1b[2J" in str(odd)
    assert "a\\|b" in markdown(odd)
    assert "<b>" not in markdown(odd)
    plot_results(odd).savefig(io.BytesIO(), format="svg")  # mathtext would refuse \nope
