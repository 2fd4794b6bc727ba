"""Benchmarks against the peers. Run them from a checkout: `make bench`.

A workload is one module, listed below, that defines

    CONTESTANTS: list[Contestant]
    def prepare(arena: Arena, options: Options) -> Start

`prepare` stores the weights and computes the reference, once. What it returns is called for each
run, with those of the contestants that the user chose, and gives a race.
"""

# Each with its contestants in a quick run, most of whose time goes on starting processes.
TIMES = {
    "greedy_batch": "torch-tuned,ctranslate2-float32",
    "beam_search": "numpy-tuned,ctranslate2-float32",
    "greedy_single": "numpy-tuned,ctranslate2-float32",
    "llama_single": "torch-tuned,ctranslate2-float32",
    "llama_batch": "numpy-tuned,ctranslate2-int8",
    "sentence_pairs": "numpy-tuned,nn-fused",
    "encoder_short": "tuned,nn-fused",
    "encoder_long": "numpy-tuned,nn-fused",
    "small_model": "numpy",
    "training": "torch-tuned,nn",
}
# These run only when they are named, and then once: memory does not vary as time does.
MEMORY = {"memory_by_length": "numpy-tuned", "loading_memory": "numpy-tuned"}
WORKLOADS = TIMES | MEMORY
