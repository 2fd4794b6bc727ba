"""`check_cache`: a model's cached steps, held against its own full pass."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import accumulate

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from triptych.models.running.batches import Ids
from triptych.system.display import Displayable
from triptych.system.terminal import Progress, quiet
from triptych.verify.diff.cache.causes import CacheCause, Experiments
from triptych.verify.diff.cache.stepping import Logits, Stepper
from triptych.verify.diff.captures import Capture, Output
from triptych.verify.diff.capturing import make_capture
from triptych.verify.diff.judging import is_random, judge
from triptych.verify.diff.lines.divergence import find_divergence
from triptych.verify.diff.result import Locations, both_sides, figure, indented, located
from triptych.verify.recording.rounding import HALVES
from triptych.verify.recording.runs import Inputs, quickly
from triptych.verify.user_models.arrays import to_numpy
from triptych.verify.user_models.crashes import Crash
from triptych.verify.user_models.subjects import Subject, hold
from triptych_specs.errors import InputError


@dataclass(frozen=True)
class Trial:
    """One way of feeding the ids."""

    name: str
    sizes: tuple[int, ...]  # how many ids each call got
    error: float
    first_position: int | None


@dataclass(frozen=True, repr=False)
class CacheCheck(Displayable):
    """The answer of `check_cache`. `first_position` is that of the first trial that fails.

    In `first` and `last`, `original` is `full` and `port` is `step`.
    """

    ok: bool
    first_position: int | None
    error: float
    trials: tuple[Trial, ...]
    causes: tuple[CacheCause, ...] = ()
    last: Locations | None = None
    first: Locations | None = None

    @property
    def cause(self) -> str | None:
        return self.causes[0].id if self.causes else None

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"cause": self.cause}

    def __rich__(self) -> RenderableType:
        verdict = f"The cache agrees with the full pass over {sum(self.trials[0].sizes)} tokens."
        if not self.ok:
            verdict = (
                f"The cache does not agree with the full pass, from position {self.first_position}."
            )
        lines: list[RenderableType] = [Text(verdict, style="bold green" if self.ok else "bold red")]
        lines += [Text(f"{cause.summary}: {cause.evidence}.") for cause in self.causes]
        if not self.ok and not self.causes:
            lines.append(Text("No experiment shows the cause."))
        lines.append(Text(""))
        for trial in self.trials:
            wrong = (
                ""
                if trial.first_position is None
                else f", wrong from position {trial.first_position}"
            )
            lines.append(indented(f"{trial.name}: error {figure(trial.error)}{wrong}"))
        if self.first:
            lines += [Text("\nFirst values that differ", style="bold")]
            lines += both_sides(self.first, brief=False, names=("full", "step"))
        return Group(*lines)


def check_cache(
    full: Callable[..., object],
    step: Callable[..., object],
    ids: object,
    *,
    framework: str | None = None,
    progress: Progress = quiet,
) -> CacheCheck:
    """Find out whether decoding with a KV cache gives the logits that one full pass does.

    `full(ids)` gives logits. `step(new_ids, cache)` gives `(logits, cache)`, starting from
    `cache=None`. `framework` says which arrays they take: "torch", "jax", "mlx" or "numpy".
    """
    given = np.array(to_numpy(ids))
    if given.dtype.kind not in "iu" or given.ndim not in (1, 2) or given[..., 1:].size == 0:
        found = f"{given.dtype} {given.shape}"
        raise InputError(f"ids must be whole numbers, (batch, len) with len over 1, not {found}")
    whole = hold(full, framework)
    stepper = Stepper(hold(step, framework or whole.framework), given.ndim == 2)
    with quickly(whole):
        return _check(whole, stepper, given, progress)


def _check(whole: Subject, stepper: Stepper, given: Ids, progress: Progress) -> CacheCheck:
    ids = np.atleast_2d(given)
    reference = make_capture(whole, Inputs((given,), {}), "full", False, progress)
    output = reference.outputs.get("logits", next(iter(reference.outputs.values())))
    if output.array.shape[:-1] != given.shape:
        raise InputError(f"full must give logits for every position, but gave {output.array.shape}")
    if is_random(output, reference.precision):
        raise InputError("full is random between calls, so switch its dropout off")
    expected = Output(
        stepper.logits(output.array, len(ids)),
        rerounded=tuple(stepper.logits(x, len(ids)) for x in output.rerounded),
    )
    itself = judge(expected, Output(expected.array), reference.precision)
    if not itself.agrees:
        raise InputError("full gives NaN or no finite logit, so there is nothing to compare with")
    trials: list[Trial] = []
    for sizes, name in _schedules(ids.shape[1]).items():
        progress(f"Feeding {name}")
        try:
            logits = stepper.feed(ids, sizes)[0]
        except Crash:
            if all(trial.first_position is None for trial in trials):
                raise
            continue
        trials.append(_trial(name, sizes, logits, expected, reference.precision))
    error = max(trial.error for trial in trials)
    failed = {trial: trial.first_position for trial in trials if trial.first_position is not None}
    if not failed:
        Experiments(whole, stepper, ids, itself.leeway).require_telling(expected.array)
        return CacheCheck(True, None, error, tuple(trials))
    progress("Looking for the cause")
    position = next(iter(failed.values()))
    causes = Experiments(whole, stepper, ids, 2 * itself.tolerance).causes(expected.array, position)
    # A call with several tokens has the most to show, if it comes after others.
    chunked = (trial for trial in failed if min(trial.sizes[:2]) > 2)
    fullest = next(chunked, list(failed)[-1])
    with np.errstate(all="ignore"):
        last, first = _locate(reference, output, stepper, ids, fullest, progress)
    return CacheCheck(False, position, error, tuple(trials), tuple(causes), last, first)


def _schedules(length: int) -> dict[tuple[int, ...], str]:
    """The ways in which people feed a cache, as the size of each call."""
    prefill, third = max(length * 3 // 4, 1), length // 3
    # A windowed cache may be wrong only for chunks that fill its window, or that overrun it.
    chunks = [*range(2, 9), *(2**power for power in range(4, length.bit_length()))]
    rests = [length - 1, *(size for size in chunks if length / 2 < size < length), length // 2]
    ways = {
        "one token at a time": [],
        f"a prefill of {prefill}, then one at a time": [prefill],
        **{f"chunks of {size}": [size] * length for size in chunks if size <= length / 2},
        "two turns of a chat": [third, 1, 1, third + 1],
        **{
            f"a prefix of {length - size}, then {size} at once": [length - size, size]
            for size in rests
        },
    }
    schedules: dict[tuple[int, ...], str] = {}
    for name, sizes in ways.items():
        ends = {min(end, length) for end in accumulate([0, *sizes, *[1] * length])}
        schedules.setdefault(tuple(np.diff(sorted(ends)).tolist()), name)
    return schedules


def _trial(
    name: str, sizes: tuple[int, ...], logits: list[Logits], full: Output, precision: str
) -> Trial:
    positions: list[int] = []
    for size, end, actual in zip(sizes, accumulate(sizes), logits, strict=True):
        if actual.shape[1] not in (1, size) or actual.shape[2] != full.array.shape[2]:
            shape = (len(actual), size, full.array.shape[2])
            raise InputError(f"step must give logits of shape {shape}, not {actual.shape}")
        positions += range(end - actual.shape[1], end)
    rerounded = tuple(x[:, positions] for x in full.rerounded)
    expected = Output(full.array[:, positions], rerounded=rerounded)
    judged = judge(expected, Output(np.concatenate(logits, axis=1)), precision)
    errors = judged.errors.reshape(len(full.array), len(positions), -1).max(axis=(0, 2))
    wrong = (at for at, error in zip(positions, errors, strict=True) if error > judged.leeway)
    return Trial(name, sizes, judged.error, next(wrong, None))


def _locate(
    reference: Capture, output: Output, stepper: Stepper, ids: Ids, trial: Trial, progress: Progress
) -> tuple[Locations | None, Locations | None]:
    """Only the failing call is recorded. Its values are sought as parts of the full pass's."""
    if reference.precision in HALVES:  # too coarse to tell a part from a coincidence
        return None, None
    assert trial.first_position is not None
    done = sum(end <= trial.first_position for end in accumulate(trial.sizes))
    start = sum(trial.sizes[:done])
    new = Inputs((stepper.theirs(ids[:, start : start + trial.sizes[done]]),), {})
    step = make_capture(stepper.at(ids, trial.sizes[:done]), new, "step", False, progress)
    end = next(iter(step.outputs.values())).end
    ends = [(output.end, end)]
    return located(
        find_divergence(
            reference.values, step.values, ends, reference.precision, trial.error, is_part=True
        )
    )
