"""The JSON, the tables and the plot."""

import io
import json
from pathlib import Path

import pytest
from matplotlib.colors import to_hex

from tests.benchmarking.support import MACHINE, entry, race, results, steady
from triptych.benchmarking import load_results, plot_results, tables
from triptych.benchmarking.plots import COLOURS
from triptych_specs.errors import InputError

SAMPLE = Path(__file__).with_name("results_v1.json")


def markdown(run):
    return tables.markdown(tables.sections(run))


def test_version_1_still_loads_and_gives_its_statistics():
    first = load_results(SAMPLE).to_dict()["workloads"][0]["entries"][0]
    assert (first["median_seconds"], first["quartile_seconds"]) == (0.3, pytest.approx([0.2, 0.4]))
    assert (first["flops_per_second"], first["share_of_matmul"]) == pytest.approx((40e9, 0.4))


def test_saving_into_one_folder_keeps_every_earlier_run(tmp_path):
    for name in "abc":
        results(race(entry("x", 1), name=name, title=name)).save(tmp_path)
    folders = [*sorted((tmp_path / "earlier").iterdir()), tmp_path]
    assert [load_results(folder).workloads[0].name for folder in folders] == ["a", "b", "c"]
    assert "### a\n" in (folders[0] / "bench.md").read_text("utf-8")


def test_the_table_shows_figures_and_absences():
    text = " ".join(str(load_results(SAMPLE)).split())
    assert "PyTorch, tuned 300 ms 1.00× 2.50 s 500 MB 3e-07 nn.Transformer 480 ms 1.60×" in text
    assert "CTranslate2: not installed (no module named ctranslate2)" in text
    assert "fast._multiply 90%" in text
    assert "twice as fast" not in text


def test_a_long_name_leaves_room_for_its_figures():
    assert "1.00×" in str(results(race(entry("a", 1, label="a long name " * 10))))


def test_markdown_has_the_same_figures():
    text = markdown(load_results(SAMPLE))
    assert "| PyTorch, tuned | 300 ms | 1.00× | 2.50 s | 500 MB | 3e-07 |" in text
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


def test_only_a_wrong_output_makes_a_run_not_ok():
    assert results(race(entry("nn", status="failed"), entry("x", status="not installed"))).ok
    assert not results(race(entry("nn", status="wrong"))).ok


def test_the_plot_shows_throughput_and_memory_in_each_frameworks_colour():
    slow = steady("torch-written", 0.4, peak_bytes=3 * 10**8)
    gone = entry("nn", status="failed")
    times = race(slow, gone, steady("flax-tuned", 0.2), steady("torch-tuned", 0.1), amount=100)
    growth = [entry("numpy-tuned", length=n, call_bytes=n * 10**6) for n in (2, 4)]
    figure = plot_results(results(times, race(*growth, measure="memory by length")))
    speed, memory, added, peak = figure.axes
    assert speed.get_xlabel() == "tokens a second"
    assert [bar.get_width() for bar in speed.patches] == pytest.approx([1000, 500, 250, 0])
    assert [text.get_text() for text in speed.texts] == ["1,000", "500", "250", "failed"]
    assert [bar.get_width() for bar in memory.patches] == [0, 0, 300, 0]
    colours = [to_hex(bar.get_facecolor()) for bar in speed.patches[:3]]
    assert colours == [COLOURS[x] for x in ("torch", "flax", "torch")]
    assert [text.get_text() for text in figure.legends[0].texts] == ["torch", "peers", "flax"]
    assert added.lines[0].get_xydata().tolist() == [[2, 2], [4, 4]]
    assert [text.get_text() for text in peak.get_legend().texts] == ["numpy-tuned"]
    assert added.lines[0].get_color() == COLOURS["numpy"]


def test_a_users_text_stays_text():
    odd = results(race(entry("nn", 1, label="a|b"), title="[red]$\\nope$ <b>\x1b[2J"))
    assert "[red]$\\nope$ <b>\\x1b[2J" in str(odd)
    assert "a\\|b" in markdown(odd)
    assert "<b>" not in markdown(odd)
    plot_results(odd).savefig(io.BytesIO(), format="svg")  # mathtext would refuse \nope
