import shutil

import pytest

import triptych
from tests.page.support import MARKUP, NAME, TEXT, read_page, write_run
from triptych.benchmarking.records import Entry, Machine, Race
from triptych.benchmarking.results import Results
from triptych.system.terminal import to_json


@pytest.fixture(scope="session")
def benchmark_file(tmp_path_factory):
    """Made-up figures in the real format."""
    timed = [
        Entry(name="a", label="slow one", kind="written", seconds=[1.9, 2.0, 2.1]),
        Entry(name="b", label=MARKUP, kind="tuned", seconds=[0.4, 0.5, 0.6]),
        Entry(name="c", label="very slow one", kind="bfloat16", seconds=[50.0]),
        Entry(name="d", label="wrong one", kind="peer", status="wrong", detail=MARKUP),
    ]
    growing = [
        Entry(name="a", label="growing", kind="written", length=length, call_bytes=length**2)
        for length in (1000, 2000, 4000)
    ]
    common = {"error_measure": "relative", "tolerance": 1e-5}
    races = [
        Race(name="time", title=f"计时 {MARKUP}", entries=timed, **common),
        Race(name="memory", title="memory", measure="memory by length", entries=growing, **common),
    ]
    machine = Machine(
        cpu="Abacus 9",
        cores=2,
        threads=2,
        memory_bytes=10**9,
        system="Linux",
        device="cpu",
        blas="none",
        versions={},
        matmul_flops_per_second={},
    )
    path = tmp_path_factory.mktemp("bench") / "bench.json"
    path.write_text(to_json(Results(date="2026-01-01", machine=machine, workloads=races).to_dict()))
    return path


@pytest.fixture(scope="session")
def full_report(checkpoints, benchmark_file, tmp_path_factory):
    """A page with every section, and with markup wherever a user's words get in."""
    folder = tmp_path_factory.mktemp("report")
    model = shutil.copytree(checkpoints["bart"], folder / NAME)
    steps = [
        {"step": n, "loss": 6 / n, "tokens": 50 * n, "seconds": n / 10} for n in range(1, 2001)
    ]
    steps[0] |= {"impl": "flax", "hardware": f"Slide rule {MARKUP}"}
    validation = {"step": 2000, "validation_loss": 1.5, "bleu": 31.24, "bleu_signature": "nrefs:1"}
    run = write_run(folder / f"run {NAME}", [*steps, validation])
    return triptych.report(
        model, folder / "page.html", text=TEXT, benchmarks=benchmark_file, training=run
    )


@pytest.fixture(scope="session")
def page(full_report):
    return read_page(full_report.path)
