"""The peak memory of loading a large checkpoint and generating with it."""

from dataclasses import replace

from benchmarks import lineups
from benchmarks.peers.generating import TRANSFORMERS
from benchmarks.suite import Options, Start, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.generating import build_generation
from triptych.benchmarking.models import ours
from triptych.benchmarking.records import Race

CONTESTANTS = [*ours(build_generation, "tuned"), TRANSFORMERS]


def prepare(arena: Arena, options: Options) -> Start:
    model = lineups.BART_BASE if options.quick else "facebook/bart-large-cnn"
    workload = lineups.bart_workload("loading_memory", options, 1, model=model)
    workload = replace(workload, title=f"loading {workload.title}")

    def start(contestants: list[Contestant]) -> Race:
        race = arena.race(workload, contestants, rounds=0)
        race.measure = "peak memory"
        return race

    return start


if __name__ == "__main__":
    main("loading_memory")
