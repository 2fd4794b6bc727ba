"""`check_cache`: a model's cached steps, held against its own full pass."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from triptych.models.running.batches import Ids
from triptych.system.display import Displayable
from triptych.system.terminal import Progress, quiet
from triptych.verify.diff.cache_causes import CacheCause, Experiments
from triptych.verify.diff.captures import Capture, Output
from triptych.verify.diff.comparison import located
from triptych.verify.diff.measuring import measure
from triptych.verify.diff.outputs import is_random, judge
from triptych.verify.diff.parting import find_parting
from triptych.verify.diff.result import Locations, both_sides, figure, indented
from triptych.verify.diff.stepping import Logits, Stepper
from triptych.verify.recording.rounding import HALVES
from triptych.verify.recording.runs import Inputs, run_plainly
from triptych.verify.user_models.arrays import to_numpy
from triptych.verify.user_models.crashes import Crash, their_code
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

    def to_dict(self) -> dict[str, Any]:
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
    full: Callable[..., Any],
    step: Callable[..., Any],
    ids: Any,
    *,
    framework: str | None = None,
    progress: Progress = quiet,
) -> CacheCheck:
    """Find out whether decoding with a KV cache gives the logits that one full pass does.

    `full(ids)` gives logits. `step(new_ids, cache)` gives `(logits, cache)`, starting from
    `cache=None`. `framework` says which arrays they take: "torch", "jax" or "numpy".
    """
    given = np.array(to_numpy(ids))
    if (
        given.dtype.kind not in "iu"
        or given.ndim not in (1, 2)
        or given.shape[-1] < 2
        or not given.size
    ):
        found = f"{given.dtype} {given.shape}"
        raise InputError(f"ids must be whole numbers, (batch, len) with len over 1, not {found}")
    ids, whole = np.atleast_2d(given), hold(full, framework)
    stepper = Stepper(hold(step, framework or whole.framework), given.ndim == 2)
    reference = measure(whole, Inputs((given,), {}), "full", False, progress)
    output = reference.outputs.get("logits", next(iter(reference.outputs.values())))
    if output.array.shape[:-1] != given.shape:
        raise InputError(f"full must give logits for every position, but gave {output.array.shape}")
    if is_random(output, reference.precision):
        raise InputError("full is random between calls, so switch its dropout off")
    expected = stepper.logits(output.array, len(ids))
    trials: list[Trial] = []
    for name, sizes in _schedules(ids.shape[1]).items():
        progress(f"Feeding {name}")
        try:
            logits = stepper.feed(ids, sizes)[0]
        except Crash:
            if all(trial.first_position is None for trial in trials):
                raise
            continue
        trials.append(
            _trial(name, sizes, logits, replace(output, array=expected), reference.precision)
        )
    failed = next((trial for trial in trials if trial.first_position is not None), None)
    error = max(trial.error for trial in trials)
    if failed is None or failed.first_position is None:
        return CacheCheck(True, None, error, tuple(trials))
    progress("Looking for the cause")
    reach = 4 * output.largest_noise
    causes = _leak(whole, stepper, ids, expected, reach) or tuple(
        Experiments(stepper, ids, reach).causes(failed.first_position)
    )
    # A call with several tokens, or with many before it, has the most to show.
    fullest = [trial for trial in trials if trial.first_position is not None][-1]
    with np.errstate(all="ignore"):
        last, first = _locate(reference, output, stepper, ids, fullest, progress)
    return CacheCheck(False, failed.first_position, error, tuple(trials), causes, last, first)


def _schedules(length: int) -> dict[str, tuple[int, ...]]:
    prefill = max(length * 3 // 4, 1)
    return {
        "one token at a time": (1,) * length,
        f"a prefill of {prefill}, then one at a time": (prefill,) + (1,) * (length - prefill),
        "chunks of 3": (3,) * (length // 3) + (length % 3,) * bool(length % 3),
    }


def _trial(
    name: str, sizes: tuple[int, ...], logits: list[Logits], full: Output, precision: str
) -> Trial:
    """The steps are taken to round as much as the full pass does."""
    errors, wrong = [], []
    for size, end, actual in zip(sizes, accumulate(sizes), logits, strict=True):
        if actual.shape[1] not in (1, size) or actual.shape[2] != full.array.shape[2]:
            shape = (len(actual), size, full.array.shape[2])
            raise InputError(f"step must give logits of shape {shape}, not {actual.shape}")
        for offset, position in enumerate(range(end - actual.shape[1], end)):
            expected = replace(full, array=full.array[:, position])
            pair = judge(expected, replace(full, array=actual[:, offset]), precision)
            errors.append(pair.error)
            wrong += [] if pair.is_slight else [position]
    return Trial(name, sizes, max(errors), min(wrong, default=None))


def _leak(
    full: Subject, stepper: Stepper, ids: Ids, expected: Logits, reach: float
) -> tuple[CacheCause, ...]:
    """No cache can match a full pass in which tokens see later ones."""
    changed = ids.copy()
    changed[:, -1] = np.where(ids[:, -1] == ids.max(), ids.min(), ids.max())
    with full.unchanged(), their_code("full"):
        actual = stepper.logits(run_plainly(full, Inputs((stepper.theirs(changed),), {})), len(ids))
    if not np.abs(actual - expected)[:, :-1].max() > reach:
        return ()
    evidence = "its last token changes the logits before it"
    return (CacheCause("full-sees-future", "The full pass is not causal", evidence),)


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
    step = measure(stepper.at(ids, trial.sizes[:done]), new, "step", False, progress)
    end = next(iter(step.outputs.values())).end
    if output.end is None or end is None:
        return None, None
    ends = [(output.end, end)]
    return located(
        find_parting(
            reference.values, step.values, ends, reference.precision, trial.error, is_part=True
        )
    )
