"""What several workloads share: their contestants, and how their inputs are made."""

from benchmarks.peers.ctranslate import CTRANSLATE2
from benchmarks.peers.forward import MARIAN, NN_FUSED
from benchmarks.peers.generating import TRANSFORMERS
from benchmarks.peers.llama import LLAMA_CPP
from benchmarks.suite import Options
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Workload
from triptych.benchmarking.forward import build_forward, forward_workload
from triptych.benchmarking.generating import Generation, Rows, build_generation, generation_workload
from triptych.benchmarking.models import Stored, ours
from triptych.models.running.batches import random_batch
from triptych.models.sources import Source, resolve
from triptych_specs.errors import InputError

FORWARD = [*ours(build_forward, "tuned"), NN_FUSED, MARIAN]
GENERATING = [*ours(build_generation, "tuned"), TRANSFORMERS, *CTRANSLATE2]
CONTINUING = [*GENERATING, LLAMA_CPP]

BART_BASE, SMOLLM2 = "facebook/bart-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUICK_NEW_TOKENS = 4


def random_workload(
    name: str, arena: Arena, preset: str, batch_size: int, length: int, padded: bool = False
) -> Workload:
    model = Stored.of(resolve(preset), arena.scratch)
    batch = random_batch(model.config, batch_size, length, length, padded=padded)
    title = f"{preset}, batch {batch_size} × length {length}" + ", padded" * padded
    return forward_workload(name, title, model, batch)


def bart_workload(
    name: str, options: Options, count: int, num_beams: int = 1, model: str = BART_BASE
) -> Workload:
    source = resolve(model)
    return _generation(name, options, source, _sentences(source, options, count), 32, num_beams)


def llama_workload(name: str, options: Options, count: int) -> Workload:
    """The prompts are cut to one length: CTranslate2 would read a longer one a token at a time."""
    source = resolve(SMOLLM2)
    sentences = _sentences(source, options, count)
    length = min(map(len, sentences))
    return _generation(name, options, source, [row[:length] for row in sentences], 64)


def _sentences(source: Source, options: Options, count: int) -> Rows:
    if source.tokenizer is None:
        raise InputError(f"{source.name} has no tokenizer")
    return [source.tokenizer.encode(text).ids for text in options.sentences.english[:count]]


def _generation(
    name: str, options: Options, source: Source, inputs: Rows, new_tokens: int, num_beams: int = 1
) -> Workload:
    new_tokens = _QUICK_NEW_TOKENS if options.quick else new_tokens
    search = "greedy" if num_beams == 1 else f"{num_beams} beams"
    plural = "s" * (len(inputs) > 1)
    rows = f"sentence{plural}"
    if not source.config.has_encoder:
        rows = f"prompt{plural} of {len(inputs[0])} tokens"
    title = (
        f"{source.name.rpartition('/')[2]}, {search}, {len(inputs)} {rows} "
        f"({options.sentences.origin}) × {new_tokens} new tokens"
    )
    task = Generation(Stored(source.name, source.config), inputs, new_tokens, num_beams)
    return generation_workload(name, title, task)
