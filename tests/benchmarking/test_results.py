"""The JSON, the tables and the plot."""

import io
import json
from pathlib import Path

import pytest

from tests.benchmarking.support import MACHINE, entry, race, results
from triptych.benchmarking import load_results, plot_results
from triptych.benchmarking.merging import merged, pooled
from triptych.benchmarking.tables import markdown
from triptych_specs.errors import InputError

SAMPLE = Path(__file__).with_name("results_v1.json")


def test_version_1_still_loads_and_gives_its_statistics():
    first = load_results(SAMPLE).to_dict()["workloads"][0]["entries"][0]
    assert (first["median_seconds"], first["quartile_seconds"]) == (0.3, pytest.approx([0.2, 0.4]))
    assert (first["flops_per_second"], first["share_of_matmul"]) == pytest.approx((40e9, 0.4))


def test_saving_into_one_folder_keeps_every_earlier_run(tmp_path):
    for name in "abc":
        results(race(entry("x", 1), name=name)).save(tmp_path)
    folders = [*sorted((tmp_path / "earlier").iterdir()), tmp_path]
    assert [load_results(folder).workloads[0].name for folder in folders] == ["a", "b", "c"]
    assert "### a:" in (folders[0] / "bench.md").read_text("utf-8")


def test_the_table_shows_figures_and_absences():
    text = " ".join(str(load_results(SAMPLE)).split())
    assert "PyTorch, tuned 300 ms 1.00× 67% 2.50 s 500 MB 3e-07 nn.Transformer 480 ms 1.60×" in text
    assert "CTranslate2: not installed (no module named ctranslate2)" in text
    assert "fast._multiply 90%" in text
    assert "twice as fast" not in text


def test_markdown_has_the_same_figures():
    text = markdown(load_results(SAMPLE))
    assert "| PyTorch, tuned | 300 ms | 1.00× | 67% | 2.50 s | 500 MB | 3e-07 |" in text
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


def test_rows_are_sorted_and_the_ratio_is_to_the_fastest_in_float32():
    int8 = entry("int8", 1, reduced_precision=True, equal_tokens=0.999)
    ours = entry("torch-tuned", 2, equal_tokens=1, share_in_16_bits=0.9)
    text = markdown(results(race(entry("slow", 5, equal_tokens=1), ours, int8)))
    assert (
        "| int8 | 1.00 s | 0.50× | 99% |\n"
        "| torch-tuned | 2.00 s | 1.00× | 100% |\n"
        "| slow | 5.00 s | 2.50× | 100% |"
    ) in text
    assert "torch-tuned kept 90% of its matrices' elements in 16 bits" in text


@pytest.mark.parametrize(
    ("flops", "share_in_16_bits", "share_of_limit"),
    [(10**10, 0, "40%"), (10**10, 1, "20%"), (3 * 10**10, 1, "30%"), (6 * 10**10, 0, "60%")],
)
def test_the_limit_is_the_slower_of_arithmetic_and_reading(flops, share_in_16_bits, share_of_limit):
    ours = entry("torch-tuned", 1, share_in_16_bits=share_in_16_bits)
    run = results(race(ours, useful_flops=flops, weights_read=10**9))
    assert "imit" not in markdown(run)
    run.machine = MACHINE.model_copy(update={"read_bytes_per_second": 10e9})
    assert f"| 1.00 s | 1.00× | {share_of_limit} |" in markdown(run)


def test_several_runs_give_each_ratio_once_with_its_range():
    times = [(1, 3, 2), (2, 8, 1), (4, 8, 3)]
    runs = [race(*map(entry, ("torch-tuned", "torch-written", "peer"), run)) for run in times]
    text = markdown(results(pooled(runs)))
    assert "| forward | peer | 1.00× (0.50 to 2.00) |  |  |" in text
    assert "| forward | itself, as written | 4.00× (2.00 to 4.00) |  |  |" in text
    assert text.count("×") == 2


def test_a_contestant_that_was_wrong_in_any_run_has_no_time():
    runs = [entry("x", 1), entry("x", status="failed"), entry("x", status="wrong")]
    (together,) = pooled([race(run) for run in runs]).entries
    assert (together.status, together.seconds) == ("wrong", [])


def test_a_new_race_replaces_its_namesake_unless_it_could_not_start():
    stored = [race(entry("x", 1), name=name) for name in "abc"]
    new = [race(entry("x", 2), name="b"), race(entry("x", status="failed"), name="c")]
    assert merged(stored, new) == [stored[0], new[0], stored[2]]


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
