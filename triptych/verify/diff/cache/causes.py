"""Experiments that show why a cache is wrong. Each names its cause only if it sees it happen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Ids
from triptych.verify.diff.cache.stepping import Logits, Stepper
from triptych.verify.diff.judging import token_errors
from triptych.verify.recording.runs import Inputs, run_plainly
from triptych.verify.recording.values import widened
from triptych.verify.user_models.arrays import framework_of, from_numpy, is_float, to_numpy
from triptych.verify.user_models.contents import Item, contents
from triptych.verify.user_models.crashes import Crash, their_code
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError


@dataclass(frozen=True)
class CacheCause:
    id: str
    summary: str
    evidence: str


class Experiments:
    """`reach` is the largest error that rounding can give the logits."""

    def __init__(self, full: Subject, stepper: Stepper, ids: Ids, reach: float) -> None:
        self.full, self.stepper, self.ids, self.reach = full, stepper, ids, reach

    def require_telling(self, expected: Logits) -> None:
        """A pass means nothing if a broken cache would have given the same logits."""
        earlier = self.ids[:, :-1]
        if earlier.shape[1] < 3 or (earlier == earlier[:, :1]).all():
            raise InputError("these ids could not show a fault: give four or more, and varied ones")
        changed = np.hstack([self._other_tokens(earlier), self.ids[:, -1:]])
        if not self._differ(self._full_pass(changed)[:, -1], expected[:, -1]):
            raise InputError(
                "full's last logits do not depend on the earlier ids by more than rounding, so no "
                "fault in the cache could show: use trained or larger random weights, in float32"
            )

    def causes(self, expected: Logits, first_position: int) -> Iterator[CacheCause]:
        if cause := self._full_sees_future(expected):
            yield cause
            return
        for experiment in (
            self._stuck_positions,
            self._top_left_mask,
            self._visible_slots,
            self._missing_mask,
            lambda: self._overflow(first_position),
        ):
            try:
                if len(self.ids[0]) >= 5 and (cause := experiment()):
                    yield cause
            except Crash:  # an experiment that their step cannot take shows nothing
                continue

    def _full_sees_future(self, expected: Logits) -> CacheCause | None:
        """No cache can match a full pass in which tokens see later ones."""
        changed = np.hstack([self.ids[:, :-1], self._other_tokens(self.ids[:, -1:])])
        if not self._differ(self._full_pass(changed)[:, :-1], expected[:, :-1]):
            return None
        evidence = "its last token changes the logits before it"
        return CacheCause("full-sees-future", "The full pass is not causal", evidence)

    def _stuck_positions(self) -> CacheCause | None:
        """In the first layer's cache, a repeated token differs from itself by position alone."""
        same = np.repeat(self.ids[:, :1], 4, axis=1)
        caches = [self._cache(same, sizes) for sizes in ([3], [3, 1], [4])]
        paths = set(caches[0]).intersection(*caches)
        # The layers may be stacked in one array.
        parts = (
            [cache[path][first] for cache in caches]
            for path in paths
            for first in (..., slice(1))
            if caches[0][path].ndim
        )
        if not any(_repeats_itself(*arrays) for arrays in parts):
            return None
        evidence = "a repeated token is cached exactly as it was at an earlier position"
        return CacheCause("positions", "The positions do not advance with the cache", evidence)

    def _top_left_mask(self) -> CacheCause | None:
        for sizes in ([3, 2], [3, 1]):
            sees = [self._matters(position, sizes) for position in range(3)]
            if sees == [True, False, False]:
                summary = "The future mask is aligned top-left, as if the cache were empty"
                evidence = "the token at position 3 sees position 0, but not 1 or 2"
                return CacheCause("future-mask", summary, evidence)
            if sees == [False] * 3:
                evidence = "no earlier token makes a difference to the one at position 3"
                return CacheCause("unread", "The cache is not read", evidence)
        return None

    def _missing_mask(self) -> CacheCause | None:
        if not self._matters(4, [3, 2]):
            return None
        evidence = "the token at position 4 changes the logits at position 3"
        return CacheCause("sees-future", "New tokens see those that come after them", evidence)

    def _visible_slots(self) -> CacheCause | None:
        """Slots that are still empty after two calls are filled with noise before the second."""
        empty = {path: x == 0 for path, x in self._cache(self.ids, [1, 1]).items() if x.ndim > 2}

        def spoil(number: int, cache: object) -> object:
            holder = [cache]
            for item in _arrays(holder) if number == 0 else ():
                where = empty.get(item.path)
                if where is not None and where.shape == item.value.shape:
                    _fill_with_noise(item, where)
            return holder[0]

        clean = self.stepper.feed(self.ids, [1, 1])[0][1]
        if not self._differ(clean, self.stepper.feed(self.ids, [1, 1], spoil)[0][1]):
            return None
        evidence = "noise in slots that nothing has been written to changes the logits"
        return CacheCause("unwritten-slots", "Unwritten slots of the cache are visible", evidence)

    def _overflow(self, position: int) -> CacheCause | None:
        if position < 2:
            return None
        caches = [self._cache(self.ids, [1] * (position + more)) for more in (-1, 0, 1)]
        for path in set(caches[0]).intersection(*caches):
            for axis in range(caches[0][path].ndim):
                filled = [_filled(cache[path], axis) for cache in caches]
                if filled == [position - 1, position, position]:
                    evidence = f"it is full after {position} tokens, and takes more with no error"
                    return CacheCause("overflow", "The cache silently overflows", evidence)
        return None

    def _matters(self, position: int, sizes: Sequence[int]) -> bool | None:
        """Whether another token there changes the first logits of the second call."""
        changed = self.ids.copy()
        changed[:, position] = self._other_tokens(changed[:, position])
        before, after = (self.stepper.feed(ids, sizes)[0][1] for ids in (self.ids, changed))
        if np.array_equal(changed, self.ids) or before.shape[1] != sizes[1]:
            return None
        # A token that is hidden makes no difference at all, not even by rounding.
        is_same = np.array_equal(before[:, 0], after[:, 0])
        return False if is_same else self._differ(before[:, 0], after[:, 0]) or None

    def _differ(self, one: Logits, other: Logits) -> bool:
        return bool(token_errors(one, other).max() > self.reach)

    def _other_tokens(self, ids: Ids) -> Ids:
        """From among those that were given, since the vocabulary may forbid others."""
        tokens = np.unique(self.ids)
        return tokens[(np.searchsorted(tokens, ids) + 1) % len(tokens)]

    def _full_pass(self, ids: Ids) -> Logits:
        with self.full.unchanged(), their_code("full"):
            outputs = run_plainly(self.full, Inputs((self.stepper.theirs(ids),), {}))
        return self.stepper.logits(outputs, len(ids))

    def _cache(self, ids: Ids, sizes: Sequence[int]) -> dict[str, HostArray]:
        arrays: dict[str, HostArray] = {}

        def keep(number: int, cache: object) -> object:
            if number == len(sizes) - 1:
                arrays.update(
                    {x.path: np.array(widened(to_numpy(x.value))) for x in _arrays([cache])}
                )
            return cache

        self.stepper.feed(ids, sizes, keep)
        return arrays


def _arrays(holder: list[object]) -> list[Item]:
    return [item for item in contents(holder) if framework_of(item.value) and is_float(item.value)]


def _fill_with_noise(item: Item, where: HostArray) -> None:
    array, framework = to_numpy(item.value), framework_of(item.value)
    noise = np.random.default_rng(0).standard_normal(array.shape).astype(array.dtype)
    assert framework is not None
    spoilt = from_numpy(np.where(where, noise, array), framework)
    if framework != "jax":
        item.value[...] = spoilt
    elif item.put:
        item.put(spoilt)


def _filled(array: HostArray, axis: int) -> int:
    return int(np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).any(axis=1).sum())


def _repeats_itself(before: HostArray, stepped: HostArray, at_once: HostArray) -> bool:
    """Whether a step wrote values that were there already, where one longer call writes new."""
    is_written = bool(np.count_nonzero(stepped) > np.count_nonzero(before))
    expected = _new_elements(before, at_once)
    return is_written and expected >= 4 and _new_elements(before, stepped) <= expected / 10


def _new_elements(before: HostArray, after: HostArray) -> int:
    old, new = np.sort(np.append(before, [0, 0])), after.ravel()
    spots = np.searchsorted(old, new).clip(1, len(old) - 1)
    gaps = np.minimum(np.abs(old[spots] - new), np.abs(old[spots - 1] - new))
    return int(np.count_nonzero(gaps > 1e-5 * (np.abs(new) + np.abs(old).mean())))
