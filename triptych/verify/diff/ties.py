"""Showing that a difference is a near tie, by running one side again with the other choice.

A router that picks another expert changes its token by much, and every later token a little. So no
tolerance can excuse it, but with the same pick the two must agree everywhere.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.captures import Capture, Output
from triptych.verify.diff.capturing import makes_choices
from triptych.verify.diff.inputs import inputs_for
from triptych.verify.diff.outputs import Outcome, edited
from triptych.verify.recording.runs import Inputs, run_recorded
from triptych.verify.recording.values import Value, widened
from triptych.verify.user_models.arrays import is_float
from triptych.verify.user_models.crashes import their_code
from triptych.verify.user_models.subjects import Subject

_MOST_ROUNDS = 12
_BETTER = 0.8  # a flip is kept if it leaves no more than this share of its token's error

Flip = tuple[int, int, int, int]  # which choice, which row of it, and the two indices to exchange


def with_ties_flipped(
    subject: Subject, given: Inputs, capture: Capture, judged: Callable[[Capture], Outcome]
) -> tuple[Outcome, int]:
    """The outcome and the number of flips, which is 0 unless they bring agreement.

    In each round, every wrong token tries the closest of its ties that it has not tried yet.
    """
    unflipped = judged(capture)
    names, worst = next(iter(unflipped.wrong.items()))
    if not makes_choices(capture.values) or not np.isfinite(worst.error):
        return unflipped, 0

    def run(flips: set[Flip]) -> tuple[Outcome, dict[int, list[Flip]]]:
        router = _Router(flips, worst.tolerance, len(worst.errors))
        with subject.unchanged(), their_code("running it with another choice"):
            arrays = run_recorded(subject, inputs_for(subject, given), steer=router).outputs
        outputs = {name: _moved(x, arrays.get(name)) for name, x in capture.outputs.items()}
        return judged(replace(capture, outputs=outputs)), router.ties()

    kept: set[Flip] = set()
    tried: set[Flip] = set()
    outcome, ties = run(kept)
    for _ in range(_MOST_ROUNDS):
        errors = outcome.judged[names].errors
        wrong = np.flatnonzero(errors > worst.tolerance).tolist()
        untried = ((token, [flip for flip in ties[token] if flip not in tried]) for token in wrong)
        trials = {token: flips[0] for token, flips in untried if flips}
        if not trials:
            break
        tried |= set(trials.values())
        attempt = run(kept | set(trials.values()))
        after = attempt[0].judged[names].errors
        if better := {flip for t, flip in trials.items() if after[t] < _BETTER * errors[t]}:
            kept |= better
            outcome, ties = attempt if len(better) == len(trials) else run(kept)
    is_explained = kept and all(x.error <= x.leeway for x in outcome.judged.values())
    return (outcome, len(kept)) if is_explained else (unflipped, 0)


class _Router:
    """Steers one call, and notes each tie that is within `reach` of its row's largest score."""

    def __init__(self, flips: set[Flip], reach: float, tokens: int) -> None:
        self._flips, self._reach, self._tokens = flips, reach, tokens
        self._count = 0
        self._found: list[tuple[float, int, Flip]] = []

    def __call__(self, scores: Value, picks: HostArray) -> HostArray:
        self._count += 1
        width = scores.shape[-1] if scores.shape else 0
        is_by_row = picks.shape[: len(scores.shape) - 1] == scores.shape[:-1]
        if scores.data is None or not scores.varies or not is_by_row or not picks.size or not width:
            return picks
        table = widened(scores.data).reshape(-1, width)
        rows = picks.reshape(len(table), -1).copy()
        for count, row, one, other in self._flips:
            if count == self._count and row < len(rows):
                here = rows[row].copy()
                rows[row][here == one], rows[row][here == other] = other, one
        if rows.max() < width:
            self._found += self._near_ties(table, rows)
        return rows.reshape(picks.shape)

    def ties(self) -> dict[int, list[Flip]]:
        """Each token's, the closest first."""
        found = defaultdict(list)
        for _, token, flip in sorted(self._found):
            found[token].append(flip)
        return found

    def _near_ties(self, table: HostArray, rows: HostArray) -> Iterator[tuple[float, int, Flip]]:
        """Among the neighbours in rank, one is picked and one is not, unless all are sorted."""
        order = np.argsort(table, axis=1)
        is_picked = np.zeros(table.shape, bool)
        np.put_along_axis(is_picked, rows.astype(int), True, axis=1)
        ranked, is_picked = (np.take_along_axis(x, order, 1) for x in (table, is_picked))
        scales = np.abs(np.where(np.abs(table) < 1e8, table, 0)).max(axis=1, keepdims=True)
        for step in (1, 2):
            gaps = (ranked[:, step:] - ranked[:, :-step]) / scales
            is_open = (is_picked[:, step:] != is_picked[:, :-step]) | (rows.shape == table.shape)
            for row, at in np.argwhere(is_open & (gaps <= self._reach)).tolist():
                flip = self._count, row, int(order[row, at]), int(order[row, at + step])
                yield float(gaps[row, at]), row * self._tokens // len(table), flip


def _moved(output: Output, array: HostArray | None) -> Output:
    """With another array, and the same noise around it."""
    if array is None or array.shape != output.array.shape or not is_float(array):
        return output if array is None else replace(output, array=array, rerounded=())
    shift = np.nan_to_num(widened(array) - widened(output.array))
    return replace(edited(output, lambda x: widened(x) + shift), array=array)
