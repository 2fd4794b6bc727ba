"""The memory that one call of the encoder adds, as its input grows longer."""

import ctypes
import platform
from functools import partial

from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant, Kind, Runner, Seat
from triptych.benchmarking.forward import Forward, build_forward, forward_workload
from triptych.benchmarking.models import Stored, ours
from triptych.benchmarking.records import Race
from triptych.models.running.batches import random_batch
from triptych.models.sources import resolve

LENGTHS, QUICK_LENGTHS = (512, 2048, 5120), (256, 512)
LONGEST_AS_WRITTEN = 2048

_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def build(impl: str, kind: Kind, task: Forward, seat: Seat) -> Runner:
    """Left to itself, glibc keeps freed blocks of up to 32 MB, which would count as needed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 128 * 1024)
    return build_forward(impl, kind, task, seat)


# PyTorch as written holds all of attention's scores, and so shows quadratic growth.
CONTESTANTS = [*ours(build, "tuned"), ours(build, "written")[0]]


def prepare(arena: Arena, options: Options) -> Start:
    return partial(_race_each, arena, QUICK_LENGTHS if options.quick else LENGTHS)


def _race_each(arena: Arena, lengths: tuple[int, ...], contestants: list[Contestant]) -> Race:
    title = f"encoder, one row of length {lengths[0]:,} to {lengths[-1]:,}"
    model = Stored.of(resolve("encoder", {"max_len": lengths[-1]}), arena.scratch)
    entries = []
    for length in lengths:
        batch = random_batch(model.config, 1, length, 0)
        # The readable model would hold gigabytes of scores for the longest row.
        workload = forward_workload("memory_by_length", title, model, batch, reference="tuned")
        able = [x for x in contestants if x.kind == "tuned" or length <= LONGEST_AS_WRITTEN]
        race = arena.race(workload, able, rounds=0)
        entries += [entry.model_copy(update={"length": length}) for entry in race.entries]
    race.measure, race.useful_flops = "memory by length", None
    race.entries = sorted(entries, key=lambda entry: entry.name)
    return race


if __name__ == "__main__":
    main("memory_by_length")
