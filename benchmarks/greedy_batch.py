"""Greedy generation for a batch of sentences."""

from benchmarks import lineups, targets
from benchmarks.suite import Options, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.records import Race

CONTESTANTS = lineups.GENERATING


def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race:
    workload = lineups.bart_workload("greedy_batch", options, 8 if options.quick else 32)
    race = arena.race(workload, contestants)
    race.targets = [
        targets.speedup(race, "our best is 1.5× CTranslate2", 1.5, ["ctranslate2"]),
        targets.speedup(
            race, "all three are 1.5× transformers", 1.5, ["transformers"], targets.ALL_THREE
        ),
    ]
    return race


if __name__ == "__main__":
    main("greedy_batch")
