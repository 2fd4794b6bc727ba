"""A few long rows through the encoder, where attention begins to count."""

from benchmarks import lineups
from benchmarks.suite import Options, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.records import Race

CONTESTANTS = lineups.FORWARD


def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race:
    workload = lineups.encoder_workload("encoder_long", arena, 1 if options.quick else 8, 256)
    return arena.race(workload, contestants)


if __name__ == "__main__":
    main("encoder_long")
