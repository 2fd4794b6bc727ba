"""What several workloads share: their contestants, and how their inputs are made."""

from benchmarks.peers.forward import PEERS
from benchmarks.peers.generating import CTRANSLATE2, TRANSFORMERS
from benchmarks.suite import Options
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Workload
from triptych.benchmarking.forward import build_forward, forward_workload
from triptych.benchmarking.generating import Generation, build_generation, generation_workload
from triptych.benchmarking.models import Stored, ours
from triptych.loading.sources import resolve
from triptych.running.batches import random_batch
from triptych_specs.errors import InputError

FORWARD = [*ours(build_forward, "written", "tuned"), *PEERS]
GENERATING = [*ours(build_generation, "tuned"), TRANSFORMERS, CTRANSLATE2]

BART_BASE = "facebook/bart-base"
NEW_TOKENS, QUICK_NEW_TOKENS = 32, 4


def encoder_workload(name: str, arena: Arena, batch_size: int, length: int) -> Workload:
    model = Stored.of(resolve("encoder"), arena.scratch)
    batch = random_batch(model.config, batch_size, length, 0, padded=False)
    return forward_workload(name, f"encoder, batch {batch_size} × length {length}", model, batch)


def bart_workload(
    name: str, options: Options, count: int, num_beams: int = 1, model: str = BART_BASE
) -> Workload:
    source = resolve(model)
    if source.tokenizer is None:
        raise InputError(f"{model} has no tokenizer")
    inputs = [source.tokenizer.encode(text).ids for text in options.sentences.english[:count]]
    new_tokens = QUICK_NEW_TOKENS if options.quick else NEW_TOKENS
    search = "greedy" if num_beams == 1 else f"{num_beams} beams"
    title = (
        f"{model.rpartition('/')[2]}, {search}, {count} sentence{'s' * (count > 1)} "
        f"({options.sentences.origin}) × {new_tokens} new tokens"
    )
    task = Generation(Stored(model, source.config), inputs, new_tokens, num_beams)
    return generation_workload(name, title, task)
