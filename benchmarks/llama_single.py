"""Continuing one prompt with a Llama of thirty narrow layers, where each call's overhead counts."""

from functools import partial

from benchmarks import lineups
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena

CONTESTANTS = lineups.CONTINUING


def prepare(arena: Arena, options: Options) -> Start:
    workload = lineups.llama_workload("llama_single", options, 1)
    return partial(arena.race, workload)


if __name__ == "__main__":
    main("llama_single")
