"""The harness, on contestants whose behaviour is known."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.benchmarking.fakes import fake
from tests.benchmarking.support import race
from tests.support import TINY
from triptych.benchmarking import contest, worker
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Seat, Workload
from triptych_specs.options import options_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads affinity and peak memory")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    log = tmp_path_factory.mktemp("arena") / "calls"
    contestants = [
        *map(fake, ["right", "wrong", "nan", "raises", "crashes", "hungry"]),
        fake("rounded", reduced_precision=True),
        fake("plain", supports=set(options_of(TINY))),
        fake("absent", imports=("no_such_library",)),
    ]
    workload = Workload(race(tolerance=0.01), log, lambda x: abs(x - 1), TINY.replace(norm="rms"))
    with pytest.MonkeyPatch.context() as patch, Arena(1, rounds=2, turn_seconds=0) as arena:
        patch.setenv("OPENBLAS_CORETYPE", "Nehalem")
        entries = arena.race(workload, contestants).entries
    calls = [line.split() for line in log.read_text().splitlines()]
    return SimpleNamespace(entries={x.name: x for x in entries}, calls=calls, arena=arena)


def test_the_first_call_is_kept_apart_from_the_timed_ones(run):
    right = run.entries["right"]
    assert (right.status, right.error, len(right.seconds)) == ("ok", 0, 2)
    assert right.first_result_seconds > right.first_call_seconds
    assert [call[0] for call in run.calls].count("right") == 3


@pytest.mark.parametrize(
    ("name", "status", "detail"),
    [
        ("wrong", "wrong", "error 0.5 is above 0.01"),
        ("nan", "wrong", "its output has NaN, infinity or another shape"),
        ("raises", "failed", "ValueError: no such layer"),
        ("crashes", "failed", "killed, as when memory runs out"),
        ("plain", "unsupported", "it has no norm=rms"),
        ("absent", "not installed", "no module named no_such_library"),
    ],
)
def test_a_contestant_that_goes_wrong_is_shown_as_such_and_has_no_time(run, name, status, detail):
    entry = run.entries[name]
    assert (entry.status, entry.detail) == (status, detail)
    assert (entry.seconds, entry.first_call_seconds) == ([], None)


def test_reduced_precision_is_timed_despite_its_error_which_is_reported(run):
    assert run.entries["rounded"].error == 0.25
    assert len(run.entries["rounded"].seconds) == 2


def test_a_model_says_how_much_of_it_is_in_16_bits(run):
    assert [run.entries[x].share_in_16_bits for x in ("right", "hungry")] == [0.75, 0]


def test_a_call_that_does_not_return_is_given_up(tmp_path):
    with Arena(1, time_limit=0.1) as arena:
        (entry,) = arena.race(Workload(race(), tmp_path / "calls", float), [fake("hangs")]).entries
    assert (entry.status, entry.detail) == ("too slow", "no answer within 0.1 s")


def test_the_clock_stands_still_for_untimed_work(monkeypatch, tmp_path):
    now = [0]
    monkeypatch.setattr(contest, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    seat = Seat("cpu", 1, tmp_path)

    def call():
        with seat.untimed():
            now[0] += 100
        now[0] += 3

    assert worker._timed(call, seat.clock)[0] == 3


def test_rounds_are_interleaved_and_every_other_one_runs_backwards(run):
    one_round = ["right", "hungry", "rounded"]
    assert [call[0] for call in run.calls[-6:]] == one_round + one_round[::-1]


def test_each_contestant_has_its_own_process_and_none_is_left_behind(run):
    pids = {call[0]: int(call[1]) for call in run.calls}
    assert len(set(pids.values())) == len(pids) > 1
    assert not any(map(psutil.pid_exists, pids.values()))
    assert not run.arena.scratch.exists()


def test_all_get_the_same_cores_and_no_pinned_blas_kernel(run):
    assert {tuple(call[2:]) for call in run.calls} == {("1", "1", "None")}


def test_memory_that_a_call_frees_again_still_counts_and_only_for_its_owner(run):
    hungry, right = run.entries["hungry"], run.entries["right"]
    assert hungry.call_bytes == pytest.approx(200e6, rel=0.05)
    assert hungry.peak_bytes - hungry.import_bytes == pytest.approx(200e6, rel=0.05)
    assert right.peak_bytes - right.import_bytes < 10e6


@pytest.mark.parametrize(("busy_glances", "replies"), [(3, True), (10_000, False)])
def test_a_contestant_replies_only_once_its_threads_are_idle(monkeypatch, busy_glances, replies):
    slept, sent = [], []
    clock = SimpleNamespace(sleep=slept.append, process_time=lambda: sum(slept[:busy_glances]))
    monkeypatch.setattr(worker, "time", clock)
    parent = SimpleNamespace(send=lambda message: sent.append(len(slept)))
    if replies:
        worker._reply(parent, "answer")
    else:
        with pytest.raises(RuntimeError, match="go on computing"):
            worker._reply(parent, "answer")
    assert sent == [busy_glances + 1] * replies


def test_an_array_that_may_still_be_computing_is_waited_for(tmp_path):
    promise = SimpleNamespace(block_until_ready=lambda: "ready")
    assert Seat("cpu", 1, tmp_path).finished(promise) == "ready"
