"""Continuing a batch of prompts with a small Llama."""

from functools import partial

from benchmarks import lineups
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena

CONTESTANTS = lineups.CONTINUING


def prepare(arena: Arena, options: Options) -> Start:
    workload = lineups.llama_workload("llama_batch", options, 3 if options.quick else 16)
    return partial(arena.race, workload)


if __name__ == "__main__":
    main("llama_batch")
