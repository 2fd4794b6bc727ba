"""Many short rows through the encoder, where the linear maps are nearly all of the work."""

from functools import partial

from benchmarks import lineups
from benchmarks.peers.forward import NN_COMPILED
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.forward import build_forward
from triptych.benchmarking.models import ours

CONTESTANTS = [*lineups.FORWARD, NN_COMPILED, *ours(build_forward, "written")]


def prepare(arena: Arena, options: Options) -> Start:
    workload = lineups.random_workload("encoder_short", arena, "encoder", 32, 10)
    return partial(arena.race, workload)


if __name__ == "__main__":
    main("encoder_short")
