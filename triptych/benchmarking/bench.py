"""`bench`: which framework is fastest, for the user's own model and machine."""

import inspect
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast

from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import choose, parse_only
from triptych.benchmarking.machine import start_results
from triptych.benchmarking.own_models import OwnModels, name_of, opened, read_inputs
from triptych.benchmarking.random_tokens import RandomTokens
from triptych.benchmarking.results import Results
from triptych.benchmarking.sweeps import points_of
from triptych.models.sources import ModelName, resolve
from triptych.system.terminal import Progress, quiet
from triptych.verify.diff import diff
from triptych.verify.diff.command_inputs import is_code
from triptych.verify.diff.pairing import Choice
from triptych_specs.errors import InputError
from triptych_specs.scalars import python_values

_WORK = ("batch_size", "src_len", "tgt_len", "padded", "new_tokens", "num_beams", "train", "seed")
_FOR_OURS = (*_WORK, "bfloat16", "overrides")
_FOR_OWN = ("inputs", "text", "tokenizer", "frameworks", "outputs", "pad_id")


def bench(
    model: object = "base",
    port: object = None,
    inputs: object = None,
    *,
    batch_size: int = 8,
    src_len: int | None = None,
    tgt_len: int | None = None,
    padded: bool = False,
    new_tokens: int | None = None,
    num_beams: int = 1,
    train: bool = False,
    text: str | None = None,
    tokenizer: str | None = None,
    frameworks: Sequence[str | None] | None = None,
    outputs: Choice = None,
    pad_id: int | None = None,
    sweep: Mapping[str, Sequence[int]] | None = None,
    only: str | Iterable[str] | None = None,
    bfloat16: bool = False,
    profile: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    rounds: int = 5,
    time_limit: float = 600,
    seed: int = 0,
    overrides: Mapping[str, object] | None = None,
    progress: Progress = quiet,
) -> Results:
    """Time a model in each framework, once its output has been checked, and say which is fastest.

    A MODEL runs in PyTorch, Flax and NumPy on random tokens: a forward pass; with `new_tokens`,
    generating that many; or with `train`, a training step. Your own `model`, and its `port` if it
    has one, are whatever `diff` takes, and run on `inputs`: an array, a tuple or a dict of them, or
    an .npz file. `sweep`, such as {"batch": [1, 8], "width": [256, 512]}, times every combination.
    `only` chooses contestants, such as "tuned" or "torch,flax-tuned".
    """
    only = only if only is None or isinstance(only, str) else ",".join(only) or None
    options = {name: value for name, value in locals().items() if name in _DEFAULTS}
    options = python_values(options | {"inputs": None if inputs is None else _spelled(inputs)})
    asked = {name: x for name, x in options.items() if x != _DEFAULTS[name] and x != {}}
    conditions = {name: options[name] for name in ("threads", "device", "rounds", "time_limit")}
    arena = Arena(**conditions, profile=profile, progress=progress)
    points, models = points_of(asked.get("sweep", {})), [model] if port is None else [model, port]
    is_ours = port is None and isinstance(model, ModelName) and not is_code(name_of(model))
    if misfits := [name for name in (_FOR_OWN if is_ours else _FOR_OURS) if name in asked]:
        kind = "your own models" if is_ours else "a lone MODEL, which runs on random tokens"
        raise InputError(f"{misfits[0]} is only for {kind}")

    with ExitStack() as stack:
        job: RandomTokens | OwnModels
        if is_ours:
            source = resolve(cast(ModelName, model), options["overrides"])
            job = RandomTokens(source, **{name: options[name] for name in _WORK})
        else:
            given = read_inputs(models, inputs, text, tokenizer)
            compare = partial(diff, outputs=outputs, padding=pad_id, progress=progress)
            job = OwnModels(stack.enter_context(opened(models, frameworks)), given, compare)
        words = parse_only(only, job.contestants())
        if sweep and is_ours and not words:  # every size would be compiled anew
            words = ["tuned", *["bfloat16"] * bfloat16]
        chosen = choose(job.contestants(), words)
        if not bfloat16 and not any("bfloat16" in word for word in words):
            chosen = [one for one in chosen if one.kind != "bfloat16"]
        # Every size is checked before any is timed, so that a bad one costs no measurements.
        jobs = [job.at(point, chosen) for point in points]

        results = start_results(stack.enter_context(arena), _command(models, asked))
        for point, one in zip(points, jobs, strict=True):
            progress("Preparing the reference")
            workload = one.workload(arena.scratch)
            race = workload.race
            race.point, race.command = point, results.command
            if workload.config and overrides:
                race.overrides = workload.config.model_dump(mode="json", include=set(overrides))
            results.workloads.append(race if race.entries else arena.race(workload, chosen))
    return results


# The keywords that are options of the command too.
_DEFAULTS = {
    name: keyword.default
    for name, keyword in inspect.signature(bench).parameters.items()
    if name not in ("model", "port", "progress")
}


def _command(models: list[object], asked: Mapping[str, object]) -> str:
    """The command that asks for the same run."""
    words = ["triptych", "bench", *map(_spelled, models)]
    for name, value in asked.items():
        option = "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
        parts = [value]
        if isinstance(value, dict) and name != "outputs":
            parts = [{key: x} for key, x in value.items()]
        for part in parts:
            words += [option] if part is True else [option, _spelled(part)]
    return shlex.join(words)


def _spelled(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}={_spelled(x)}" for key, x in value.items())
    if isinstance(value, list | tuple | range):
        return ",".join(map(_spelled, value))
    is_plain = isinstance(value, int | float | None)
    return str(value) if is_plain else name_of(value) or type(value).__name__
