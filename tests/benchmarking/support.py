"""Results with round figures, and running a contestant without a process of its own."""

from triptych.benchmarking.contest import Seat
from triptych.benchmarking.records import Entry, Machine, Race
from triptych.benchmarking.results import Results

MACHINE = Machine(
    cpu="Some CPU",
    cores=4,
    threads=2,
    memory_bytes=8_000_000_000,
    system="Linux x86_64",
    device="cpu",
    blas="openblas 0.3, Haswell kernel",
    versions={"python": "3.11.7"},
    matmul_flops_per_second={"NumPy": 80e9, "PyTorch": 100e9},
)


def output_of(build, task, *arguments, scratch=None):
    """What a contestant would hand in, computed in this process."""
    seat = Seat("cpu", 1, scratch)
    with seat.for_life:
        runner = build(*arguments, task, seat)
        return runner.read(runner.call())


def entry(name, *seconds, **fields):
    kind = name.partition("-")[2]
    kind = kind if kind in ("tuned", "written", "compiled", "bfloat16") else "peer"
    times = {"seconds": seconds, "round_seconds": seconds}
    return Entry(**{"name": name, "label": name, "kind": kind, **times, **fields})


def steady(name, seconds, first=None, **fields):
    """Five rounds within 2% of each other. `torch-tuned` is labelled "torch, tuned"."""
    times = [seconds * x for x in (0.98, 0.99, 1, 1.01, 1.02)]
    usual = {"label": name.replace("-", ", "), "first_call_seconds": first or seconds}
    return entry(name, *times, **usual | fields)


def race(*entries, **fields):
    usual = {"name": "forward", "title": "A title", "error_measure": "relative", "tolerance": 1e-5}
    return Race(entries=entries, **usual | fields)


def results(*races):
    return Results(date="2026-01-02T03:04:05+00:00", machine=MACHINE, workloads=races)
