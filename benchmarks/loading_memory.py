"""The peak memory of loading a large checkpoint and generating with it."""

from dataclasses import replace

from benchmarks import lineups
from benchmarks.peers.generating import TRANSFORMERS
from benchmarks.suite import Options, main
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant
from triptych.benchmarking.generating import build_generation
from triptych.benchmarking.models import ours
from triptych.benchmarking.records import Race

CONTESTANTS = [*ours(build_generation, "tuned"), TRANSFORMERS]


def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race:
    model = lineups.BART_BASE if options.quick else "facebook/bart-large-cnn"
    workload = lineups.bart_workload("loading_memory", options, 1, model=model)
    race = arena.race(replace(workload, title=f"loading {workload.title}"), contestants, rounds=0)
    race.measure = "peak memory"
    return race


if __name__ == "__main__":
    main("loading_memory")
