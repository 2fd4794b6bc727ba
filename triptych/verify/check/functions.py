"""Checking a port that is a function."""

from dataclasses import replace

from triptych.models.costs.needs import bytes_to_check
from triptych.models.sources import ModelName, Source, resolve
from triptych.system.memory import require_memory
from triptych.system.terminal import Progress, quiet
from triptych.verify.check.diagnosis import diagnose
from triptych.verify.check.port import Forward, Port
from triptych.verify.check.result import Diagnosis
from triptych.verify.user_models.contents import is_module
from triptych_specs.errors import InputError, require_at_least
from triptych_specs.scalars import with_python_numbers


@with_python_numbers
def check(
    forward: Forward, config: ModelName = "tiny", *, seed: int = 0, progress: Progress = quiet
) -> Diagnosis:
    """Compare `forward(config, weights, src, tgt)` with the reference, and say why it differs.

    It gets random float32 weights and integer ids as NumPy arrays, with None for an absent stack.
    It returns the output as any framework's array, or a dict of trace names that includes "output".
    `config` is a `TransformerConfig`, or anything that `load_config` takes.
    """
    return check_source(forward, resolve(config, need_weights=False), seed, progress)


def assert_matches(forward: Forward, config: ModelName = "tiny", *, seed: int = 0) -> None:
    """Raise an `AssertionError` that holds the diagnosis, unless `check` finds agreement."""
    __tracebackhide__ = True
    result = check(forward, config, seed=seed)
    if not result.ok:
        raise AssertionError(str(result))


def check_source(forward: Forward, source: Source, seed: int, progress: Progress) -> Diagnosis:
    if is_module(forward):
        raise InputError("check takes a function: for a model, use check_module")
    if not callable(forward):
        raise InputError(f"forward must be a function, not {type(forward).__name__}")
    require_at_least(0, seed=seed)
    require_memory(bytes_to_check(source.config))
    result = diagnose(Port(forward), source.config, seed, progress, {}).result
    if source.checkpoint is None:
        return result
    note = (
        f"Only the config of {source.name} was used: the port ran on random weights. "
        "`triptych diff` compares two models on their own weights."
    )
    return replace(result, notes=(*result.notes, note))
