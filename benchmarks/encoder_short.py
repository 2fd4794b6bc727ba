"""Many short rows through the encoder, where the linear maps are nearly all of the work."""

from dataclasses import replace

from benchmarks import lineups
from benchmarks.suite import Options, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.forward import build_forward
from triptych.benchmarking.models import ours
from triptych.benchmarking.records import Race

# bfloat16 has a time limit: a CPU with no units for it emulates it, perhaps very slowly.
CONTESTANTS = [
    *lineups.FORWARD,
    *(replace(contestant, time_limit=15) for contestant in ours(build_forward, "bfloat16")),
]


def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race:
    workload = lineups.encoder_workload("encoder_short", arena, 32, 10)
    return arena.race(workload, contestants, 2 * arena.rounds)  # short calls are the noisiest


if __name__ == "__main__":
    main("encoder_short")
