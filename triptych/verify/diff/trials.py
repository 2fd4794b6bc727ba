"""The inputs on which ports of language models go wrong: long, batched, padded and cached."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from triptych.models.running.batches import Ids
from triptych.system.terminal import Progress
from triptych.verify.diff.cache.check import check_cache
from triptych.verify.diff.capturing import plain_capture, require_memory_to_start
from triptych.verify.diff.comparison import compare
from triptych.verify.diff.inputs import own_config, parameters_of
from triptych.verify.diff.outputs import Mask, Request, judge_outputs
from triptych.verify.diff.result import Difference, Trial
from triptych.verify.diff.sides import NAMES, Side
from triptych.verify.recording.runs import Inputs
from triptych.verify.user_models.arrays import is_a
from triptych.verify.user_models.crashes import Crash
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError

_SHORT, _LONG, _LONGEST, _LONGEST_CACHED = 11, 48, 1100, 72
# The settings that give a length past which a model computes something else, and its last position.
_THRESHOLDS = re.compile(
    r"(window|window_size|chunk_size|original_len|original_max_position_embeddings|max_distance"
    r"|floor_scale|index_topk)$"
)
_LIMITS = ("max_len", "max_position_embeddings", "n_positions")

Step = Callable[..., object]


@dataclass(frozen=True)
class Language:
    """What a language model's config says about the ids that it takes."""

    tokens: Ids  # all but the special ones
    stacks: int
    longest: int
    thresholds: list[int]
    longest_cached: int  # past this, the rotation depends on the length, and no cache can follow

    @classmethod
    def of(cls, subject: Subject) -> "Language | None":
        if config := own_config(subject):
            settings, stacks = list(config), len(config.stacks)
            size = min(map(config.vocab_size, config.stacks))
        elif is_a(subject.model, "transformers", "PreTrainedModel"):
            theirs = subject.model.config
            settings, stacks = (
                list(_flat(theirs.to_dict())),
                1 + getattr(theirs, "is_encoder_decoder", 0),
            )
            is_text = "input_ids" in parameters_of(subject)
            size = is_text and getattr(theirs.get_text_config(), "vocab_size", 0)
        else:
            return None
        numbers = [(key, x) for key, x in settings if type(x) is int]
        special = [x for key, x in numbers if key.endswith(("_id", "_token_index"))]
        longest = min((x for key, x in numbers if key in _LIMITS and x > 0), default=10**9)
        thresholds = [x for key, x in numbers if _THRESHOLDS.search(key) and 1 < x < longest]
        cached = longest
        if ("rope_type", "dynamic") in settings:  # which starts to scale at the limit
            thresholds, longest = [*thresholds, longest], 2 * longest
        elif ("rope_type", "longrope") in settings or ("rotary_scaling", "long") in settings:
            cached = min((x for key, x in numbers if "original" in key), default=longest)
        return (
            cls(np.setdiff1d(np.arange(size), special), stacks, longest, thresholds, cached)
            if size
            else None
        )

    def ids(self, rows: int, length: int) -> list[Ids]:
        random = np.random.default_rng(length)
        return [
            random.choice(self.tokens, (rows, min(length, self.longest)))
            for _ in range(self.stacks)
        ]


def _flat(table: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if not isinstance(value, Mapping):
            yield str(key), value
        elif not re.search("vision|audio", str(key)):
            yield from _flat(value)


@dataclass(frozen=True)
class Manner:
    """How one side takes ids, and a mask of their padding."""

    keywords: tuple[str, ...] = ()  # for the ids, if they do not go by position
    is_batched: bool = True
    mask: str = ""
    needs_mask: bool = False
    real: bool | int = 1  # what its mask holds at a real token

    def inputs(self, ids: list[Ids], padding: Mask | None = None) -> Inputs:
        kwargs = dict(zip(self.keywords, ids, strict=False))
        if self.needs_mask or padding is not None:
            is_real = np.ones(ids[0].shape, bool) if padding is None else ~padding
            kwargs[self.mask] = (is_real == bool(self.real)).astype(type(self.real))
        inputs = Inputs(() if self.keywords else tuple(ids), kwargs)
        return inputs if self.is_batched else inputs.map(lambda array: array[0])


def try_hard_inputs(sides: Sequence[Subject], step: Step | None, request: Request) -> Difference:
    """The answer is that of the first trial that fails, or else that of the first."""
    languages = [Language.of(side) for side in sides]
    language = languages[0] or languages[1]
    if language is None:
        if any(
            p.default is p.empty and "VAR" not in p.kind.name
            for p in parameters_of(sides[0]).values()
        ):
            raise InputError(
                "there is nothing to run them on: give inputs, --inputs FILE.npz or --text"
            )
        return compare(sides, [Inputs((), {})] * 2, request)
    short = language.ids(1, max(4, min([_SHORT, *language.thresholds])))
    known = Manner(("input_ids", "decoder_input_ids"), mask="attention_mask")
    manners = [
        known if x else _manner(sides, n, known, short, request) for n, x in enumerate(languages)
    ]
    result = compare(sides, [manner.inputs(short) for manner in manners], request)
    trials = [replace(result.trials[0], name="short", inputs=_size(short))]
    # An error that the short input allows needs no measuring.
    certain = result.tolerance if result.ok and not result.gradual and not request.gradients else -1

    length = short[0].shape[1]
    within = [x for x in language.thresholds if x < _LONGEST - _SHORT]
    long = language.ids(1, min(max([_LONG, *(2 * x + 3 for x in within)]), _LONGEST))
    batch = language.ids(3, length)
    right = np.arange(batch[0].shape[1]) >= batch[0].shape[1] - np.array([[0], [1], [length // 2]])
    for name, ids, padding in [
        ("long", long, None),
        ("batched", batch, None),
        ("padded on the right", batch, right),
        ("padded on the left", batch, right[:, ::-1]),
    ]:
        request.progress(f"Trying {name} inputs")
        trial = Trial(name, _size(ids), "not tried")
        if len(ids[0]) > 1 and not all(manner.is_batched for manner in manners):
            trials.append(replace(trial, detail="a side takes one sequence at a time"))
        elif padding is not None and not all(manner.mask for manner in manners):
            trials.append(replace(trial, detail="a side takes no mask of the padding"))
        else:
            inputs = [manner.inputs(ids, padding) for manner in manners]
            hidden = False if padding is None or language.stacks == 2 else padding
            trial, found = _tried(trial, sides, inputs, replace(request, padding=hidden), certain)
            trials.append(trial)
            result = found if found and result.ok and not found.ok else result
    if beyond := set(language.thresholds) - set(within):
        advice = "too long to run here: `triptych shrink` makes it short"
        trials.append(Trial("longer", f"past {min(beyond):,} tokens", "not tried", detail=advice))
    if result.ok:
        worst = max(trial.error or 0 for trial in trials)
        is_held = all(trial.outcome != "failed" for trial in trials)
        result = replace(result, ok=is_held, error=worst, tolerance=max(result.tolerance, worst))
    result = replace(result, trials=tuple(trials))
    if step is None:
        return replace(
            result,
            trials=(*trials, Trial("cached", "", "not tried", detail="no step function was given")),
        )
    ids = [
        long[0][:, : min(max([_SHORT, *within]) + _SHORT, _LONGEST_CACHED, language.longest_cached)]
    ]
    return with_cache_checked(
        result, sides[1], step, replace(manners[1], keywords=()).inputs(ids), request.progress
    )


def _manner(
    sides: Sequence[Subject], number: int, known: Manner, ids: list[Ids], request: Request
) -> Manner:
    """Of the ways in which a function may take ids and a mask, the one that fits the model best."""
    parameters = list(parameters_of(sides[number]).values())[len(ids) :]
    mask = next((p for p in parameters if re.search("mask|padding", p.name)), None)
    plain = Manner(mask=mask.name, needs_mask=mask.default is mask.empty) if mask else Manner()
    # Only transformers' name says whether True marks the real tokens or the padding.
    fills = [1, True] if plain.mask == "attention_mask" else [True, 1, False, 0]
    options = [replace(plain, real=real, needs_mask=True) for real in fills if mask]
    options += [] if plain.needs_mask else [Manner()]
    reference = plain_capture(sides[1 - number], known.inputs(ids), NAMES[1 - number])
    for is_batched in (True, False):
        errors = []
        for option in (replace(option, is_batched=is_batched) for option in options):
            with suppress(Crash), np.errstate(all="ignore"):
                capture = plain_capture(sides[number], option.inputs(ids), NAMES[number])
                pair = (reference, capture) if number else (capture, reference)
                errors.append((judge_outputs(*pair, request.outputs, None).worst[1].error, option))
        if errors:
            least = min(error for error, _ in errors)
            best = next(option for error, option in errors if error <= 1.5 * least + 1e-4)
            return replace(best, needs_mask=plain.needs_mask)
    return plain


def _tried(
    trial: Trial, sides: Sequence[Subject], inputs: list[Inputs], request: Request, certain: float
) -> tuple[Trial, Difference | None]:
    """A port fails if it crashes on what the original takes."""
    captures = []
    try:
        require_memory_to_start(list(zip(sides, inputs, strict=True)), request.gradients)
        for side, given, name in zip(sides, inputs, NAMES, strict=True):
            captures.append(plain_capture(side, given, name))
        padding = request.padding if isinstance(request.padding, np.ndarray) else None
        with np.errstate(all="ignore"):
            outcome = judge_outputs(captures[0], captures[1], request.outputs, padding)
        error = max((x.error for x in outcome.judged.values()), default=np.inf)
        if error <= certain and not (outcome.randomness or outcome.uncovered):
            return replace(trial, outcome="held", error=error), None
        result = compare(sides, inputs, request)
    except InputError as refusal:
        outcome_name = "failed" if isinstance(refusal, Crash) and captures else "not tried"
        return replace(trial, outcome=outcome_name, detail=str(refusal)), None
    return replace(result.trials[0], name=trial.name, inputs=trial.inputs), result


def with_cache_checked(
    result: Difference, port: Side, step: Step, given: Inputs, progress: Progress
) -> Difference:
    """The port's cached steps are held against its own full pass."""
    if not isinstance(port, Subject) or not given.arrays():
        raise InputError("a step function needs ids, and a port that can be run")
    ids = next(iter(given.arrays().values()))
    trial, cache = Trial("cached", _size([np.atleast_2d(ids)]), "not tried"), None
    masks = {name: x for name, x in given.kwargs.items() if "mask" in name or "padding" in name}
    full = (
        partial(port.model, **{k: port.array(x) for k, x in masks.items()}) if masks else port.model
    )
    try:
        cache = check_cache(full, step, ids, framework=port.framework, progress=progress)
        trial = replace(trial, outcome="held" if cache.ok else "failed", error=cache.error)
    except InputError as refusal:
        trial = replace(
            trial,
            outcome="failed" if isinstance(refusal, Crash) else "not tried",
            detail=str(refusal),
        )
    return replace(
        result,
        ok=result.ok and trial.outcome != "failed",
        trials=(*result.trials, trial),
        cache=cache,
    )


def _size(ids: list[Ids]) -> str:
    return "{} × {} ids".format(*ids[0].shape)
