"""The suite's workloads. A new one is one entry of `BENCHMARKS`."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import decoding
from benchmarks.peers.ctranslate import CTRANSLATE2
from benchmarks.peers.forward import EXPORTED, MARIAN, NN_COMPILED, NN_FUSED
from benchmarks.peers.generating import TRANSFORMERS
from benchmarks.peers.llama import LLAMA_CPP
from benchmarks.sentences import MODEL_WRITTEN, Sentences
from benchmarks.training import multi30k_workload
from triptych import export
from triptych.benchmarking.contest import Contestant, Runner, Seat, Workload
from triptych.benchmarking.forward import Forward, build_forward, forward_workload
from triptych.benchmarking.generating import Generation, build_generation, generation_workload
from triptych.benchmarking.models import Stored, ours
from triptych.benchmarking.records import Kind
from triptych.benchmarking.training import TRAINERS
from triptych.models.running.batches import make_batch, random_batch
from triptych.models.sources import resolve
from triptych.system.config_files import parse_overrides
from triptych_specs.errors import InputError

BART_BASE, SMOLLM2 = "facebook/bart-base", "HuggingFaceTB/SmolLM2-135M-Instruct"

# Changes to `modern`, as for `--set`. A small vocabulary leaves the time to the part that is meant.
_TWO_LAYERS = "num_decoder_layers=2 tgt_vocab_size=512 max_len=4096 num_kv_heads=none"
_EXPERTS = f"{_TWO_LAYERS} d_model=512 num_heads=8 num_experts=64 experts_per_token=4 d_expert=256"
# The heads are as wide as those of Qwen3-Next and of DeepSeek-V3.
_DELTA = f"""{_TWO_LAYERS} d_model=256 num_heads=8 mixer_pattern=d qk_norm=true attention_gate=true
    delta_key_heads=4 delta_key_size=128 delta_value_size=128"""
# transformers takes rotary angles in float32, and unscaled ones would put it 1e-5 off.
_LATENT = f"""{_TWO_LAYERS} d_model=1024 num_heads=16 head_size=128 d_latent=512 d_ff=1024
    layer_norm_eps=1e-6 rotary_scaling=linear rotary_factor=32.0"""
_MMAP_THRESHOLD = -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Options:
    scratch: Path
    quick: bool = False  # smaller sizes
    sentences: Sentences = MODEL_WRITTEN


@dataclass(frozen=True)
class Benchmark:
    contestants: list[Contestant]  # a quick run has the first and the last
    prepare: Callable[[Options], Iterable[Workload]]  # stores weights and computes references


def _forward(shapes: list[tuple[str, int, int]], options: Options) -> Iterator[Workload]:
    for preset, rows, length in shapes[:1] if options.quick else shapes:
        model, rows = Stored.of(resolve(preset), options.scratch), 1 if options.quick else rows
        batch = random_batch(model.config, rows, length, length, padded=preset == "tiny")
        title = f"{preset}, batch {rows} × length {length}" + ", padded" * (preset == "tiny")
        yield forward_workload(title, model, batch)


def _sentence_pairs(options: Options) -> Iterator[Workload]:
    count = 4 if options.quick else 32
    sources, translations = options.sentences.word_ids()
    model = Stored.of(resolve("base"), options.scratch)
    batch = make_batch(model.config, {"encoder": sources[:count], "decoder": translations[:count]})
    padding = np.mean(np.hstack(list(batch.arguments.values())) == model.config.src_pad_id)
    title = f"base, {count} sentence pairs ({options.sentences.origin}), {padding:.0%} padding"
    yield forward_workload(title, model, batch)


def _generation(model: str, count: int, num_beams: int, options: Options) -> Iterator[Workload]:
    source, count = resolve(model), min(count, 3) if options.quick else count
    if source.tokenizer is None:
        raise InputError(f"{model} has no tokenizer")
    inputs = [source.tokenizer.encode(text).ids for text in options.sentences.english[:count]]
    rows, new_tokens = f"{count} sentence{'s' * (count > 1)}", 32
    if not source.config.has_encoder:  # CTranslate2 would read a longer prompt a token at a time
        length, new_tokens = min(map(len, inputs)), 64
        inputs = [row[:length] for row in inputs]
        rows = f"{count} prompt{'s' * (count > 1)} of {length} tokens"
    new_tokens = 4 if options.quick else new_tokens
    search = "greedy" if num_beams == 1 else f"{num_beams} beams"
    title = f"{model.rpartition('/')[2]}, {search}, {rows} ({options.sentences.origin})"
    task = Generation(Stored(model, source.config), inputs, new_tokens, num_beams)
    yield generation_workload(f"{title} × {new_tokens} new tokens", task)


def _experts(options: Options) -> Iterator[Workload]:
    model = Stored.of(resolve("modern", parse_overrides(_EXPERTS.split())), options.scratch)
    for rows in (1,) if options.quick else (1, 16):
        title = f"64 experts with 4 chosen, batch {rows} × length 32"
        batch = random_batch(model.config, rows, 0, 32, padded=False)
        yield _at(forward_workload(title, model, batch, exact="tuned"), batch=rows)


def _delta_rule(options: Options) -> Iterator[Workload]:
    model = _exported("delta", _DELTA, options)
    for length in (128,) if options.quick else (512, 2048, 4096):
        batch = random_batch(model.config, 1, 0, length)
        yield _at(forward_workload(f"the delta rule, length {length}", model, batch), length=length)


def _latent_decoding(options: Options) -> Iterator[Workload]:
    context, steps = (64, 4) if options.quick else (2048, 32)
    title = f"latent attention, {steps} new tokens after {context}"
    yield decoding.decoding_workload(title, _exported("latent", _LATENT, options), context, steps)


def _memory_by_length(options: Options) -> Iterator[Workload]:
    model = Stored.of(resolve("encoder", {"max_len": 4096}), options.scratch)
    for length in (256, 512) if options.quick else (512, 2048, 4096):
        batch = random_batch(model.config, 1, length, 0)
        workload = forward_workload(f"encoder, one row, length {length}", model, batch, "tuned")
        workload.race.measure = "memory by length"
        yield _at(workload, length=length)


def _loading_memory(options: Options) -> Iterator[Workload]:
    (workload,) = _generation(
        BART_BASE if options.quick else "facebook/bart-large-cnn", 1, 1, options
    )
    workload.race.title, workload.race.measure = f"loading {workload.race.title}", "peak memory"
    yield workload


def _at(workload: Workload, **point: int) -> Workload:
    workload.race.point = point
    return workload


def _exported(name: str, changes: str, options: Options) -> Stored:
    """Random weights in a folder that transformers reads too."""
    folder = options.scratch / name
    export("modern", folder, overrides=parse_overrides(changes.split()))
    return Stored.of(resolve(folder), options.scratch)


def _build_freeing(impl: str, kind: Kind, task: Forward, seat: Seat) -> Runner:
    """Left to itself, glibc keeps freed blocks of up to 32 MB, which would count as needed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 128 * 1024)
    return build_forward(impl, kind, task, seat)


_TUNED, _WRITTEN = ours(build_forward, "tuned"), ours(build_forward, "written")
_STOCK = [MARIAN, NN_COMPILED, NN_FUSED]
_GENERATING = [*ours(build_generation, "tuned"), TRANSFORMERS]
_BART, _LLAMA = [*_GENERATING, *CTRANSLATE2], [*_GENERATING, LLAMA_CPP, *CTRANSLATE2]
_SHAPES = [("tiny", 2, 11), ("encoder", 32, 10), ("encoder", 1, 70), ("modern", 3, 100)]

TIMES = {
    "greedy_batch": Benchmark(_BART, partial(_generation, BART_BASE, 32, 1)),
    "beam_search": Benchmark(_BART, partial(_generation, BART_BASE, 8, 4)),
    "greedy_single": Benchmark(_BART, partial(_generation, BART_BASE, 1, 1)),
    "llama_single": Benchmark(_LLAMA, partial(_generation, SMOLLM2, 1, 1)),
    "llama_batch": Benchmark(_LLAMA, partial(_generation, SMOLLM2, 16, 1)),
    "latent_decoding": Benchmark(decoding.CONTESTANTS, _latent_decoding),
    "sentence_pairs": Benchmark([*_TUNED, MARIAN, NN_FUSED], _sentence_pairs),
    "encoder_short": Benchmark(
        _TUNED + _WRITTEN + _STOCK, partial(_forward, [("encoder", 32, 10)])
    ),
    "encoder_long": Benchmark(_TUNED + _STOCK, partial(_forward, [("encoder", 8, 256)])),
    "small_model": Benchmark(_TUNED + _WRITTEN, partial(_forward, [("tiny", 2, 12)])),
    "experts": Benchmark(_TUNED, _experts),
    "delta_rule": Benchmark([*_TUNED, EXPORTED], _delta_rule),
    "flax_shapes": Benchmark(
        ours(build_forward, "tuned", "written", among=["flax"]), partial(_forward, _SHAPES)
    ),
    "training": Benchmark(
        [x for x in TRAINERS if x.kind != "bfloat16"],
        lambda options: [multi30k_workload(options.scratch, 2 if options.quick else 5)],
    ),
}
# These run only when they are named, and then once: memory does not vary as time does.
MEMORY = {
    # PyTorch as written holds all of attention's scores, and so shows quadratic growth.
    "memory_by_length": Benchmark(
        [*ours(_build_freeing, "tuned"), *ours(_build_freeing, "written", among=["torch"])],
        _memory_by_length,
    ),
    "loading_memory": Benchmark(_GENERATING, _loading_memory),
}
BENCHMARKS = TIMES | MEMORY

# What `--publish` runs, and with whom, so that it fits in a quarter of an hour on two cores.
PUBLISHED = {
    "greedy_batch": "tuned,ctranslate2",
    "llama_single": "tuned,ctranslate2,llama.cpp",
    "latent_decoding": "tuned,transformers",
    "encoder_short": "tuned,flax-written,nn-fused",
    "encoder_long": "tuned,nn-fused",
    "small_model": "tuned,flax-written",
    "experts": "tuned",
    "delta_rule": "torch,flax,transformers",
    "flax_shapes": "flax",
    "training": "tuned,compiled,nn",
}
