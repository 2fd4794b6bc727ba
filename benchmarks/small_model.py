"""A small batch through `tiny`, where tuning has the least to gain and its overhead shows."""

from functools import partial

from benchmarks import lineups
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.forward import build_forward
from triptych.benchmarking.models import ours

CONTESTANTS = ours(build_forward, "written", "tuned")


def prepare(arena: Arena, options: Options) -> Start:
    workload = lineups.random_workload("small_model", arena, "tiny", 2, 12, padded=True)
    return partial(arena.race, workload)


if __name__ == "__main__":
    main("small_model")
