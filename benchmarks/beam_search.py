"""Beam search for a few sentences, which reorders the cache at every step."""

from benchmarks import lineups
from benchmarks.suite import Options, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.records import Race

CONTESTANTS = lineups.GENERATING


def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race:
    workload = lineups.bart_workload("beam_search", options, 2 if options.quick else 8, num_beams=4)
    return arena.race(workload, contestants)


if __name__ == "__main__":
    main("beam_search")
