"""Benchmarks against the peers. Run them from a checkout: `make bench`.

A workload is one module, listed below, that defines

    CONTESTANTS: list[Contestant]
    def run(arena: Arena, contestants: list[Contestant], options: Options) -> Race

`run` is given those of its contestants that the user chose.
"""

# Each with its contestants in a quick run, most of whose time goes on starting processes.
WORKLOADS = {
    "encoder_short": "tuned,nn-fused",
    "sentence_pairs": "numpy-tuned,nn-fused",
    "encoder_long": "numpy-tuned,nn-fused",
    "greedy_batch": "torch-tuned,ctranslate2",
    "beam_search": "numpy-tuned,ctranslate2",
    "greedy_single": "numpy-tuned,ctranslate2",
    "training": "torch-tuned,nn",
    "memory_by_length": "numpy-tuned",
    "loading_memory": "numpy-tuned",
}
