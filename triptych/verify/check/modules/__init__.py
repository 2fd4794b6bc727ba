"""Checking a model as it is, under its own names.

`calling` finds how to run it, `flow` follows one call, and `structure` and `pairing` read its
layers off that. `adapter` then makes a port of it, and `report` words what the check of that found.
"""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from triptych.models.sources import ModelName, load_config
from triptych.system.terminal import Progress, quiet
from triptych.system.terminal import progress as on_standard_error
from triptych.verify.check.diagnosis import Findings, diagnose
from triptych.verify.check.faults import changed, defaults, embeddings, groups
from triptych.verify.check.isolation import MEDIUM
from triptych.verify.check.modules.adapter import Adapter
from triptych.verify.check.modules.calling import (
    CALL_ADVICE,
    Caller,
    find_caller,
    with_length_first,
)
from triptych.verify.check.modules.discovery import Discovery, Intent, discover
from triptych.verify.check.modules.experiments import repaired
from triptych.verify.check.modules.hints import Hints
from triptych.verify.check.modules.report import report
from triptych.verify.check.result import Diagnosis
from triptych.verify.user_models.arrays import is_a
from triptych.verify.user_models.contents import is_module
from triptych.verify.user_models.crashes import Crash
from triptych.verify.user_models.modules import Module
from triptych.verify.user_models.state import same_randomness
from triptych.verify.user_models.subjects import Call, Model, hold_module
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean, require_at_least
from triptych_specs.scalars import with_python_numbers

MOST_ROUNDS = 4
SLOW_PARAMETERS = 10_000_000  # from here on, progress is shown unasked


@with_python_numbers
def check_module(
    model: Model,
    call: Call | None = None,
    num_heads: int | None = None,
    *,
    like: ModelName | None = None,
    pairing: Mapping[str, str] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    **fields: object,
) -> Diagnosis:
    """Check a PyTorch, Flax or Equinox model. It is left as it was: a copy runs, on random weights.

    `call(model, src, tgt)` runs it on (batch, len) ids, and returns logits or states. `like` is the
    model that it is meant to be, at any size, and `fields` are config fields that it is meant to
    have. Any other choice that it makes is reported, and is no failure. `pairing` maps our weight
    names to its tensors where the inferred pairing is wrong.
    """
    require_at_least(0, seed=seed)
    require_at_least(1, num_heads=num_heads)
    if call is not None and not callable(call):
        raise InputError(f"call must be a function of (model, src, tgt), not {call!r}")
    if not isinstance(pairing, Mapping | None) or not all(
        isinstance(name, str) for pair in (pairing or {}).items() for name in pair
    ):
        raise InputError("pairing must be a dict from our weight names to the model's tensor names")
    given = fields | ({} if num_heads is None else {"num_heads": num_heads})
    intent = Intent(None if like is None else load_config(like), _spelled_out(given), pairing or {})
    with same_randomness(), contextlib.ExitStack() as stack:
        copy = _copy_of(model)
        caller = find_caller(copy, call, Hints(copy.model))
        if progress is None:
            size = sum(math.prod(x.shape) for x in copy.parameters.values())
            progress = stack.enter_context(on_standard_error()) if size > SLOW_PARAMETERS else quiet
        try:
            return _checked(caller, intent, seed, progress)
        except Crash as crash:
            if caller.spelled:  # which may have run only because its first ids were so small
                crash.args = (f"{crash} (it was called as {caller.spelled}; {CALL_ADVICE})",)
            raise


def _checked(caller: Caller, intent: Intent, seed: int, progress: Progress) -> Diagnosis:
    hints = Hints(caller.model.model)  # a lazy model is whole only now
    may_be_length_first = caller.spelled and caller.mixes_rows()
    if may_be_length_first and (turned := _length_first(caller, hints, intent, seed, progress)):
        return turned
    return report(*_examined(caller, hints, intent, seed, progress), hints, intent)


def _spelled_out(given: Mapping[str, object]) -> dict[str, object]:
    """With None for "none", where a field may be either."""
    is_optional = {
        name: type(None) in get_args(x.annotation)
        for name, x in TransformerConfig.model_fields.items()
    }
    for name in given.keys() - is_optional.keys():
        raise InputError(f"unknown key {name!r}{did_you_mean(name, is_optional)}")
    return {name: None if is_optional[name] and x == "none" else x for name, x in given.items()}


def _copy_of(model: Model) -> Module:
    if is_a(model, "mlx.nn", "Module"):
        raise InputError(
            "check_module cannot take an MLX module: use triptych.diff or triptych.check"
        )
    if not is_module(model):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise InputError(
            "model must be a torch.nn.Module, or a module of Flax NNX, Flax Linen or Equinox, "
            f"not {what}"
        )
    return hold_module(model).private_copy()


def _length_first(
    caller: Caller, hints: Hints, intent: Intent, seed: int, progress: Progress
) -> Diagnosis | None:
    """The result on (len, batch) ids, if attention and positions both run along that length."""
    turned = with_length_first(caller)
    try:
        if turned.mixes_rows():
            return None
        found, findings = _examined(turned, hints, intent, seed, progress)
    except InputError:
        return None
    if findings.result.unexplained or (embeddings.COUNTING, "rows") in groups(findings.variant):
        return None
    note = "It takes its ids as (len, batch), and was checked so."
    try:
        result = report(found, findings, hints, intent)
    except InputError as refusal:
        advice = "it takes (len, batch) ids, so transpose them, and end with .swapaxes(0, 1)"
        raise InputError(f"{refusal} ({advice})") from None
    return replace(result, notes=(note, *result.notes))


def _examined(
    caller: Caller, hints: Hints, intent: Intent, seed: int, progress: Progress
) -> tuple[Discovery, Findings]:
    progress("Pairing your model's tensors with ours")
    found = discover(caller, hints, intent)
    adapter, findings = _in_rounds(found.adapter, hints, intent, seed, progress)
    return replace(found, adapter=adapter), findings


def _in_rounds(
    adapter: Adapter, hints: Hints, intent: Intent, seed: int, progress: Progress
) -> tuple[Adapter, Findings]:
    """Diagnose, take what was learnt into the config and the pairing, and do it again."""
    start = changed(adapter.config, {}, adapter.visible_differences())
    for rounds_left in reversed(range(MOST_ROUNDS)):
        findings = diagnose(adapter.port, adapter.config, seed, progress, start, rounds_left > 0)
        better, rest = repaired(adapter, findings.variant, set(intent.pairing))
        if better == adapter:
            better = adapter.with_settings(**findings.result.settings)
        if findings.wrong_from in hints.sizes and adapter.config.positions != "learned":
            # JAX reads past the end of a table of sinusoids without complaint.
            better = better.with_settings(max_len=max(findings.wrong_from, MEDIUM.src_len))
        if better == adapter or not rounds_left:
            break
        adapter, known = better, defaults(better.config)
        start = changed(adapter.config, {}, {key: x for key, x in rest.items() if key in known})
        del findings  # which holds a set of weights
    return adapter, findings
