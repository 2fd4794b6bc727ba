"""Many short rows through the encoder, where the linear maps are nearly all of the work."""

from dataclasses import replace

from benchmarks import lineups, targets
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
    race = arena.race(workload, contestants, 2 * arena.rounds)  # short calls are the noisiest
    peers, others = lineups.STOCK_PEERS, ["flax-tuned", "numpy-tuned"]
    race.targets = [
        targets.speedup(race, "our best is 2× the fastest stock peer", 2, peers),
        targets.share_of_products(race, arena.machine, 0.7),
        targets.speedup(race, "tuned Flax and NumPy are ahead of every peer", 1, peers, others),
    ]
    return race


if __name__ == "__main__":
    main("encoder_short")
