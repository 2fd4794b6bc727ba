"""Greedy generation for one sentence, which reads every weight for every token."""

from benchmarks import lineups
from benchmarks.suite import Options, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.records import Race

CONTESTANTS = lineups.GENERATING


def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race:
    workload = lineups.bart_workload("greedy_single", options, 1)
    return arena.race(workload, contestants, 2 * arena.rounds)  # short calls are the noisiest


if __name__ == "__main__":
    main("greedy_single")
