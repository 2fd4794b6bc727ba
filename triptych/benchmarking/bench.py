"""`bench`: which framework is fastest, for the user's own model and machine."""

import inspect
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import choose, parse_only
from triptych.benchmarking.machine import start_results
from triptych.benchmarking.own_models import OwnModels, own_models
from triptych.benchmarking.random_tokens import RandomTokens
from triptych.benchmarking.results import Results
from triptych.benchmarking.sweeps import points_of
from triptych.models.sources import ModelName, resolve
from triptych.system.terminal import Progress, quiet
from triptych.verify.diff.command_inputs import is_code
from triptych.verify.diff.pairing import Choice
from triptych_specs.errors import InputError
from triptych_specs.scalars import python_values

_WORK = ("batch_size", "src_len", "tgt_len", "padded", "new_tokens", "num_beams", "train", "seed")
_FOR_OURS = (*_WORK, "bfloat16", "overrides")
_FOR_OWN = ("inputs", "text", "tokenizer", "frameworks", "outputs")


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
    options = python_values(options | {"inputs": None if inputs is None else _name(inputs)})
    asked = {name: x for name, x in options.items() if x != _DEFAULTS[name] and x != {}}
    conditions = {name: options[name] for name in ("threads", "device", "rounds", "time_limit")}
    arena, points = (
        Arena(**conditions, profile=profile, progress=progress),
        points_of(options["sweep"] or {}),
    )
    models = [model] if port is None else [model, port]
    is_ours = port is None and isinstance(model, ModelName) and not is_code(_name(model))
    if misfits := [name for name in (_FOR_OWN if is_ours else _FOR_OURS) if name in asked]:
        kind = "your own models" if is_ours else "a lone MODEL, which runs on random tokens"
        raise InputError(f"{misfits[0]} is only for {kind}")

    with ExitStack() as stack:
        job: RandomTokens | OwnModels
        if is_ours:
            job = RandomTokens(
                resolve(model, options["overrides"]), **{x: options[x] for x in _WORK}
            )
        else:
            given = inputs, text, tokenizer, frameworks, outputs
            job = stack.enter_context(own_models(models, *given, progress))
        words = parse_only(only, job.contestants())
        if sweep and is_ours and not words:  # every size would be compiled anew
            words = ["tuned", *["bfloat16"] * bfloat16]
        wants_16_bits = bfloat16 or any("bfloat16" in word for word in words)
        chosen = [
            x for x in choose(job.contestants(), words) if wants_16_bits or x.kind != "bfloat16"
        ]
        jobs = [job.at(point) for point in points]
        for one in jobs:
            if isinstance(one, RandomTokens):
                one.check(chosen)

        stack.enter_context(arena)
        progress("Running the reference")
        # All are prepared before any is timed, so that one which cannot run costs no measurements.
        workloads = [one.workload(arena.scratch) for one in jobs]
        results = start_results(arena, _command(models, asked))
        for point, workload in zip(points, workloads, strict=True):
            race = workload.race
            race.point, race.command = point, results.command
            fields = workload.config.model_dump(mode="json") if workload.config else {}
            race.overrides = {name: fields[name] for name in overrides or {}}
            results.workloads.append(race if race.entries else arena.race(workload, chosen))
    return results


# The keywords that are options of the command too.
_DEFAULTS = {
    name: keyword.default
    for name, keyword in inspect.signature(bench).parameters.items()
    if name not in ("model", "port", "progress")
}


def _name(given: object) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else type(given).__name__


def _command(models: list[object], asked: Mapping[str, object]) -> str:
    """The command that asks for the same run."""
    words = ["triptych", "bench", *map(_name, models)]
    for name, value in asked.items():
        option = "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            pairs = [f"{key}={_spelled(x)}" for key, x in value.items()]
            words += [
                word
                for x in ([",".join(pairs)] if name == "outputs" else pairs)
                for word in (option, x)
            ]
        else:
            words += [option] if value is True else [option, _spelled(value)]
    return shlex.join(words)


def _spelled(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
