"""A few long rows through the encoder, where attention begins to count."""

from functools import partial

from benchmarks import lineups
from benchmarks.peers.forward import NN_COMPILED
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena

CONTESTANTS = [*lineups.FORWARD, NN_COMPILED]


def prepare(arena: Arena, options: Options) -> Start:
    rows = 1 if options.quick else 8
    workload = lineups.random_workload("encoder_long", arena, "encoder", rows, 256)
    return partial(arena.race, workload)


if __name__ == "__main__":
    main("encoder_long")
