"""A contestant's process. Run as a script, so that it is pinned before any library counts cores."""

import ctypes
import gc
import importlib
import os
import resource
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

_GLANCE = 0.02  # seconds
_GLANCES = 100
_MOST_CALLS = 100  # in one turn


def serve(parent: Connection) -> None:
    """Get to a first result, take turns, and perhaps profile. Each waits to be asked for."""
    contestant, task, seat = parent.recv()
    _reply(parent, None)

    parent.recv()
    start = seat.clock()
    try:
        for module in contestant.imports:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        parent.send(("not installed", f"no module named {error.name}"))
        return
    imported = _peak_memory()
    runner = contestant.build(task, seat)
    building, built = seat.clock() - start, _peak_memory()
    _reply(parent, None)

    parent.recv()
    resident = _restart_peak()
    seconds, output = _timed(runner.call, seat.clock)
    peak = _peak_memory()
    first = {
        "first_call_seconds": seconds,
        "first_result_seconds": building + seconds,
        "import_bytes": imported,
        "peak_bytes": max(built, peak),
        "call_bytes": None if resident is None else max(peak - resident, 0),
        "share_in_16_bits": float(getattr(runner.model, "share_in_16_bits", 0)),
    }
    _reply(parent, (first, runner.read(output)))
    del output

    while (at_least := parent.recv()) != "profile":
        times: list[float] = []
        while not times or (sum(times) < at_least and len(times) < _MOST_CALLS):
            times.append(_timed(runner.call, seat.clock)[0])
        _reply(parent, times)

    from triptych.benchmarking.profiling import profile

    _reply(parent, profile(runner.call))


def _timed(call: Callable[[], object], clock: Callable[[], float]) -> tuple[float, object]:
    start = clock()
    output = call()
    return clock() - start, output


def _reply(parent: Connection, answer: object) -> None:
    """Thread pools spin for a while after their work, which would slow the next contestant."""
    for _ in range(_GLANCES):
        used = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - used < _GLANCE / 10:
            parent.send(("ok", answer))
            return
    raise RuntimeError("its threads go on computing after its call has returned")


def _peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would start from the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _restart_peak() -> int | None:
    """Forget the peak so far, where the system allows it, and say what is resident."""
    # A call that reused what loading has freed would seem to need no memory.
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _peak_memory()


def main() -> None:
    parent = Connection(int(sys.argv[1]))
    sys.path[:], cores = parent.recv()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    try:
        serve(parent)
    except (EOFError, BrokenPipeError):  # the parent has gone
        pass
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        parent.send(("failed", f"{type(error).__name__}: {cause}"))


if __name__ == "__main__":
    main()
