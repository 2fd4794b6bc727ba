"""Greedy generation for one sentence, which reads every weight for every token."""

from functools import partial

from benchmarks import lineups
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena

CONTESTANTS = lineups.GENERATING


def prepare(arena: Arena, options: Options) -> Start:
    workload = lineups.bart_workload("greedy_single", options, 1)
    return partial(arena.race, workload)


if __name__ == "__main__":
    main("greedy_single")
