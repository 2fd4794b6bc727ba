"""Beam search for a few sentences, which reorders the cache at every step."""

from functools import partial

from benchmarks import lineups
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena

CONTESTANTS = lineups.GENERATING


def prepare(arena: Arena, options: Options) -> Start:
    workload = lineups.bart_workload("beam_search", options, 2 if options.quick else 8, num_beams=4)
    return partial(arena.race, workload)


if __name__ == "__main__":
    main("beam_search")
