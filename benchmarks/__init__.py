"""Benchmarks against the peers. Run them from a checkout: `make bench`.

A workload is one module, listed below, that defines

    CONTESTANTS: list[Contestant]
    def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race

`run` is given those of its contestants that the user chose, and fills in the race's targets.
"""

WORKLOADS = (
    "encoder_short",
    "sentence_pairs",
    "encoder_long",
    "greedy_batch",
    "beam_search",
    "greedy_single",
    "training",
    "memory_by_length",
    "loading_memory",
)
