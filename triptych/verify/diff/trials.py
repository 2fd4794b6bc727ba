"""The inputs on which ports of language models go wrong: long, batched, padded and cached."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from triptych.models.running.batches import Ids
from triptych.system.terminal import Progress
from triptych.verify.diff.cache.check import check_cache
from triptych.verify.diff.capturing import plain_capture, require_memory_to_start
from triptych.verify.diff.comparison import compare
from triptych.verify.diff.inputs import inputs_for, own_config, parameters_of
from triptych.verify.diff.language import Language, language_of
from triptych.verify.diff.outputs import Mask, Request, judge_outputs
from triptych.verify.diff.padding import ids_among, named_inputs, padding_of
from triptych.verify.diff.result import Difference, Trial
from triptych.verify.diff.sides import NAMES, Side
from triptych.verify.recording.runs import Inputs
from triptych.verify.user_models.crashes import Crash
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError

_SHORT, _LONG, _LONGEST, _LONGEST_CACHED = 11, 64, 1100, 72
_PLAINLY_WRONG = 30  # times the tolerance, once another input has shown a bug

Step = Callable[..., object]


@dataclass(frozen=True)
class Manner:
    """How one side takes ids, and a mask of their padding."""

    keywords: tuple[str, ...] = ()  # for the ids, if they do not go by position
    is_batched: bool = True
    mask: str = ""
    needs_mask: bool = False
    real: bool | int = 1  # what its mask holds at a real token

    def inputs(self, ids: list[Ids], padding: Mask | None = None, recount: bool = False) -> Inputs:
        """With `recount`, a model is told to count positions from each row's first real token."""
        kwargs = dict(zip(self.keywords, ids, strict=False))
        is_real = np.ones(ids[0].shape, bool) if padding is None else ~padding
        if self.needs_mask or padding is not None:
            kwargs[self.mask] = (is_real == bool(self.real)).astype(type(self.real))
        if recount and self.keywords:
            kwargs["position_ids"] = (is_real.cumsum(1) - 1).clip(0)
        inputs = Inputs(() if self.keywords else tuple(ids), kwargs)
        return inputs if self.is_batched else inputs.map(lambda array: array[0])


_OF_A_MODEL = Manner(("input_ids", "decoder_input_ids"), mask="attention_mask")


def try_hard_inputs(sides: Sequence[Subject], step: Step | None, request: Request) -> Difference:
    language = language_of(sides[0]) or language_of(sides[1])
    if language is None:
        parameters = parameters_of(sides[0]).values()
        if any(p.default is p.empty and "VAR" not in p.kind.name for p in parameters):
            raise InputError("there is nothing to run them on: give inputs (--inputs or --text)")
        return compare(sides, [Inputs((), {})] * 2, request)
    within = [x for x in language.thresholds if x < _LONGEST - _SHORT]
    long = language.ids(1, min(max([_LONG, *(2 * x + 3 for x in within)]), _LONGEST))
    length = min(max(4, min([_SHORT, *within])), language.longest)
    padding = np.arange(length) >= length - np.array([[0], [1], [length // 2]])

    trials = _Trials(sides, language, language.ids(1, length), request)
    trials.run("long", long)
    trials.run("batched", language.ids(3, length))
    trials.run("padded on the right", language.ids(3, length), padding)
    trials.run("padded on the left", language.ids(3, length), padding[:, ::-1])
    if beyond := set(language.thresholds) - set(within):
        advice = "too long to run here, but `triptych shrink` makes that short"
        trials.done.append(Trial("longer", f"past {min(beyond):,} tokens", detail=advice))
    if step is None:
        trials.done.append(Trial("cached", detail="no step function was given"))
        return trials.answer()
    cached = min(max([_SHORT, *within]) + _SHORT, _LONGEST_CACHED, language.longest_cached)
    given = replace(trials.manners[1], keywords=()).inputs([long[0][:, :cached]])
    return with_cache_checked(trials.answer(), sides, step, given, request.progress)


class _Trials:
    """The short input is recorded and its noise measured, and the others only if it takes that."""

    def __init__(
        self, sides: Sequence[Subject], language: Language, short: list[Ids], request: Request
    ) -> None:
        self._sides, self._language = sides, language
        self._request = replace(request, padding=False)
        self.manners = [self._manner(number, short) for number in (0, 1)]
        self._results = [compare(sides, [x.inputs(short) for x in self.manners], self._request)]
        self.done = [replace(self._results[0].trials[0], name="short", inputs=_size(short[0]))]

    def run(self, name: str, ids: list[Ids], padding: Mask | None = None) -> None:
        self._request.progress(f"Trying inputs that are {name}")
        if len(ids[0]) > 1 and not all(manner.is_batched for manner in self.manners):
            trial = Trial(detail="a side takes one sequence at a time")
        elif padding is not None and not all(manner.mask for manner in self.manners):
            trial = Trial(detail="a side has no mask that works as the padding's")
        else:
            ids[0] = ids[0] if padding is None else np.where(padding, self._language.pad, ids[0])
            trial, result = self._tried(ids, padding, recount=False)
            if trial.outcome == "failed" and padding is not None and padding[:, 0].any():
                other, found = self._tried(ids, padding, recount=True)
                if other.outcome == "held":
                    trial, result = replace(other, detail="positions skip the padding"), found
            self._results += [result] if result else []
        self.done.append(replace(trial, name=name, inputs=_size(ids[0])))

    def answer(self) -> Difference:
        """That of the first input that fails, or else that of the one with the most to tell."""
        result = next((result for result in self._results if not result.ok), None)
        result = result or replace(
            max(self._results, key=lambda result: result.near_ties),
            ok=all(trial.outcome != "failed" for trial in self.done),
            error=max(trial.error or 0 for trial in self.done),
            tolerance=max(result.tolerance for result in self._results),
        )
        return replace(result, trials=tuple(self.done))

    def _tried(
        self, ids: list[Ids], padding: Mask | None, recount: bool
    ) -> tuple[Trial, Difference | None]:
        inputs = [manner.inputs(ids, padding, recount) for manner in self.manners]
        hidden = padding if self._language.stacks == 1 else None
        request = replace(self._request, padding=False if hidden is None else hidden)
        first, has_failed = self._results[0], not all(result.ok for result in self._results)
        try:
            require_memory_to_start(list(zip(self._sides, inputs, strict=True)), request.gradients)
            error = self._plain_error(inputs, hidden)
            if error <= first.tolerance and not (first.gradual or request.gradients):
                return Trial(outcome="held", error=error), None
            if has_failed and error > _PLAINLY_WRONG * first.tolerance:
                return Trial(outcome="failed", error=error), None
            result = compare(self._sides, inputs, request)
        except InputError as refusal:  # a port fails if it crashes on what the original takes
            is_the_ports = isinstance(refusal, Crash) and str(refusal).startswith(NAMES[1])
            return Trial(
                outcome="failed" if is_the_ports else "not tried", detail=str(refusal)
            ), None
        return result.trials[0], result

    def _plain_error(self, inputs: list[Inputs], padding: Mask | None = None) -> float:
        original, port = map(plain_capture, self._sides, inputs, NAMES)
        with np.errstate(all="ignore"):
            outcome = judge_outputs(original, port, self._request.outputs, padding)
        errors = [judgement.error for judgement in outcome.judged.values()]
        return np.inf if outcome.uncovered else max(errors)

    def _manner(self, number: int, ids: list[Ids]) -> Manner:
        """Of the ways in which a function may take ids and a mask, the one that fits best."""
        if language_of(self._sides[number]):
            return _OF_A_MODEL
        parameters = list(parameters_of(self._sides[number]).values())[len(ids) :]
        mask = next((p for p in parameters if re.search("mask|padding", p.name)), None)
        plain = Manner(mask=mask.name, needs_mask=mask.default is mask.empty) if mask else Manner()
        # Only transformers' name says whether True marks the real tokens or the padding.
        fills = [1, True] if plain.mask == "attention_mask" else [True, 1, False, 0]
        options = [replace(plain, real=real, needs_mask=True) for real in fills if mask]
        # A plain `mask` that does not work as a padding's may be of another kind.
        is_for_padding = re.search("attention_mask|pad.*mask", plain.mask)
        options += [] if plain.needs_mask else [plain if is_for_padding else Manner()]
        for is_batched in (True, False):
            errors: dict[int, float] = {}
            for index, option in enumerate(options):
                inputs = [_OF_A_MODEL.inputs(ids)] * 2
                inputs[number] = replace(option, is_batched=is_batched).inputs(ids)
                with suppress(Crash):
                    errors[index] = self._plain_error(inputs)
            for index, error in errors.items():
                if error <= 1.5 * min(errors.values()) + 1e-4:
                    return replace(
                        options[index], is_batched=is_batched, needs_mask=plain.needs_mask
                    )
        return plain


def with_cache_checked(
    result: Difference, sides: Sequence[Side], step: Step, given: Inputs, progress: Progress
) -> Difference:
    """The port's cached steps are held against its own full pass."""
    port, given, cache = sides[1], _unpadded(given, padding_of(None, sides, given)), None
    ids = ids_among(named_inputs(sides, given))
    if not isinstance(port, Subject) or ids is None:
        raise InputError("a step function needs ids, and a port that can be run")
    full = port.model
    if own_config(port):
        full = partial(full, None)  # which has no source
    elif others := _required_beside_ids(port, inputs_for(port, given).map(port.array)):
        full = partial(full, **others)
    try:
        cache = check_cache(full, step, ids, framework=port.framework, progress=progress)
        trial = Trial(outcome="held" if cache.ok else "failed", error=cache.error)
    except InputError as refusal:
        is_theirs = isinstance(refusal, Crash) or str(refusal).startswith("step must")
        trial = Trial(outcome="failed" if is_theirs else "not tried", detail=str(refusal))
    trials = (*result.trials, replace(trial, name="cached", inputs=_size(ids)))
    return replace(result, ok=result.ok and trial.outcome != "failed", trials=trials, cache=cache)


def _unpadded(given: Inputs, padding: Mask | None) -> Inputs:
    """A step is given no mask, so it gets the real tokens of the least padded rows."""
    if padding is None:
        return given
    least = padding[padding.sum(axis=1).argmin()]
    kept = np.ix_((padding == least).all(axis=1), ~least)
    return given.map(lambda x: x[kept] if x.shape[:2] == padding.shape else x)


def _required_beside_ids(port: Subject, inputs: Inputs) -> dict[str, object]:
    parameters = parameters_of(port)
    named = dict(zip(parameters, inputs.args, strict=False)) | dict(inputs.kwargs)
    required = [p.name for p in list(parameters.values())[1:] if p.default is p.empty]
    return {name: named[name] for name in required if name in named}


def _size(ids: Ids) -> str:
    return " × ".join(map(str, ids.shape)) + " ids"
