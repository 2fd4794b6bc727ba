"""Greedy generation for a batch of sentences."""

from benchmarks import lineups
from benchmarks.suite import Options, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.records import Race

CONTESTANTS = lineups.GENERATING


def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race:
    workload = lineups.bart_workload("greedy_batch", options, 8 if options.quick else 32)
    return arena.race(workload, contestants)


if __name__ == "__main__":
    main("greedy_batch")
