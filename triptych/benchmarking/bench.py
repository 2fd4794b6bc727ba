"""`bench`: the three implementations on the user's own model and machine."""

import inspect
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import choose, parse_only
from triptych.benchmarking.forward import build_forward, forward_workload
from triptych.benchmarking.generating import Generation, Rows, build_generation, generation_workload
from triptych.benchmarking.machine import start_results
from triptych.benchmarking.models import Stored, ours
from triptych.benchmarking.results import Results
from triptych.benchmarking.training import TRAINERS, Training, training_workload
from triptych.models.costs.needs import bytes_to_bench, bytes_to_decode, bytes_to_train
from triptych.models.generation.settings import GenerationSettings
from triptych.models.running.batches import Batch, random_batch
from triptych.models.sources import ModelName, resolve
from triptych.system.memory import require_memory
from triptych.system.terminal import Progress, quiet
from triptych.verify.compare.objective import with_labels
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few, require_at_least
from triptych_specs.scalars import with_python_numbers
from triptych_specs.shapes import choose_lengths

_DEFAULT_LENGTH = 32


@with_python_numbers
def bench(
    model: ModelName = "base",
    *,
    batch_size: int = 8,
    src_len: int | None = None,
    tgt_len: int | None = None,
    padded: bool = False,
    new_tokens: int | None = None,
    num_beams: int = 1,
    train: bool = False,
    only: str | Iterable[str] | None = None,
    bfloat16: bool = False,
    profile: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    rounds: int = 5,
    time_limit: float = 600,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = quiet,
) -> Results:
    """Time PyTorch, Flax and NumPy, as written and as tuned, on a batch of random tokens.

    The work is a forward pass; with `new_tokens`, generating that many; or with `train`, a training
    step, beside stock `nn.Transformer`. `padded` makes the rows shrink to half of the length.
    `only` chooses contestants, such as "tuned" or "torch,flax-tuned". One whose output differs from
    that of NumPy in float64 gets no time. `profile` adds where tuned PyTorch's time goes, and how
    near each contestant comes to the machine's limit.
    """
    only = only if only is None or isinstance(only, str) else ",".join(only) or None
    options = {name: value for name, value in locals().items() if name in _OPTIONS}
    require_at_least(1, batch_size=batch_size, new_tokens=new_tokens, num_beams=num_beams)
    require_at_least(0, seed=seed)
    if train and (new_tokens is not None or bfloat16):
        raise InputError("train times a step in float32: leave new_tokens and bfloat16 out")
    if train:
        everyone = TRAINERS
    elif new_tokens is None:
        everyone = ours(build_forward, "written", "compiled", "tuned", "bfloat16")
    else:
        everyone = ours(build_generation, "written", "tuned", "bfloat16")
    words = parse_only(only, everyone)
    if not bfloat16 and not any("bfloat16" in word for word in words):
        everyone = [one for one in everyone if one.kind != "bfloat16"]
    contestants = choose(everyone, words)
    arena = Arena(
        threads, device, rounds, time_limit=time_limit, profile=profile, progress=progress
    )

    source = resolve(model, overrides)
    config = source.config
    if all(one.unsupported(config) for one in contestants):
        lacks = first_few(contestants[0].unsupported(config))
        raise InputError(f"{contestants[0].label} does not support {lacks}")
    if train and config.num_labels:
        raise InputError("training runs no task head: to time the rest, set task_head=states")
    lengths = choose_lengths(config, src_len, tgt_len, _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    _check_generation(config, new_tokens, num_beams, tgt_len, lengths[1])
    needed = bytes_to_bench(config, batch_size * num_beams, *lengths, len(contestants))
    if train:
        needed += len(contestants) * bytes_to_train(config, batch_size, *lengths, "float32")
    elif new_tokens is not None:
        sizes = batch_size, num_beams, lengths[0], lengths[1] + new_tokens
        needed += bytes_to_decode(config, *sizes, "float64")
    require_memory(needed)
    batch = random_batch(config, batch_size, *lengths, seed, padded)

    with arena:
        progress("Running the reference: NumPy in float64")
        stored = Stored.of(source, arena.scratch, seed)
        size = " + ".join(str(batch.arguments[x].shape[1]) for x in _sides(batch))
        size = f"batch {batch_size} × length {size}" + ", padded" * padded
        if train:
            batches = [with_labels(config, batch)]
            title = f"{source.name}, training step, {size}"
            workload = training_workload("train", title, Training(stored, batches, batches))
        elif new_tokens is None:
            workload = forward_workload("forward", f"{source.name}, forward, {size}", stored, batch)
        else:
            search = "greedy" if num_beams == 1 else f"{num_beams} beams"
            title = f"{source.name}, {search}, batch {batch_size} × {new_tokens} new tokens"
            task = Generation(stored, _inputs(batch), new_tokens, num_beams)
            workload = generation_workload("generate", title, task)
        overrides = {field: getattr(config, field, x) for field, x in (overrides or {}).items()}
        results = start_results(arena, contestants, _command(source.name, options, overrides))
        asked = {"command": results.command, "overrides": overrides}
        results.workloads.append(arena.race(workload, contestants).model_copy(update=asked))
    return results


# The keywords that are options of the command too, and their defaults.
_OPTIONS = {
    name: keyword.default
    for name, keyword in inspect.signature(bench).parameters.items()
    if name not in ("model", "overrides", "progress")
}


def _command(model: str, options: Mapping[str, object], overrides: Mapping[str, object]) -> str:
    """The command that asks for the same run."""
    words = ["triptych", "bench", model]
    for name, value in options.items():
        if value != _OPTIONS[name]:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    for field, value in overrides.items():
        words += ["--set", f"{field}={value}"]
    return shlex.join(words)


def _sides(batch: Batch) -> list[str]:
    return [side for side in ("src", "tgt") if side in batch.arguments]


def _inputs(batch: Batch) -> Rows:
    """The first stack's rows, without their padding."""
    side = _sides(batch)[0]
    rows = zip(batch.arguments[side], getattr(batch, f"{side}_padding"), strict=True)
    return [ids[~padding].tolist() for ids, padding in rows]


def _check_generation(
    config: TransformerConfig,
    new_tokens: int | None,
    num_beams: int,
    given_tgt_len: int | None,
    tgt_len: int,
) -> None:
    if new_tokens is None:
        if num_beams != 1:
            raise InputError("num_beams is for generating: give new_tokens too")
        return
    GenerationSettings(num_beams=num_beams)
    if not config.predicts_tokens:
        raise InputError("new_tokens was given, but this model has no decoder that predicts tokens")
    if config.has_encoder and given_tgt_len is not None:
        raise InputError("new_tokens decides the target's length: leave tgt_len out")
    prompt_len = 1 if config.has_encoder else tgt_len
    if prompt_len + new_tokens > config.max_len:
        raise InputError(
            f"{new_tokens} new tokens after {prompt_len} do not fit in max_len {config.max_len}"
        )
