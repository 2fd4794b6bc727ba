"""Feeding ids to somebody's cached step, a few at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
from jaxtyping import Float

from triptych.models.running.batches import Ids
from triptych.verify.recording.in_numpy import watched
from triptych.verify.recording.runs import plainly
from triptych.verify.recording.values import widened
from triptych.verify.user_models.arrays import Array, named_arrays, to_numpy
from triptych.verify.user_models.contents import contents
from triptych.verify.user_models.crashes import their_code
from triptych.verify.user_models.subjects import Model, Subject
from triptych_specs.errors import InputError

Logits = Float[np.ndarray, "batch len vocab"]
Result = TypeVar("Result")


class Stepper:
    """Ids are (batch, len) here, and lose the batch axis on their way in if theirs had none."""

    def __init__(self, step: Subject, is_batched: bool) -> None:
        self.step, self.is_batched = step, is_batched

    def feed(
        self, ids: Ids, sizes: Sequence[int], edit: Callable[[int, object], object] = lambda _, x: x
    ) -> tuple[list[Logits], object]:
        """Each call's logits, and the last cache. `edit` gets the cache after each call."""
        with self.step.unchanged():
            return self._feed(ids, sizes, edit)

    def at(self, ids: Ids, sizes: Sequence[int]) -> Subject:
        """The call that comes after these, as a function of its ids alone."""
        return _Resumed(self.step, lambda: self._feed(ids, sizes, lambda _, x: x)[1])

    def theirs(self, ids: Ids) -> Ids:
        return ids if self.is_batched else ids[0]

    def logits(self, result: object, batch: int) -> Logits:
        """A step may give its last position's logits alone, with or without an axis for it."""
        array = np.array(widened(to_numpy(_logits_in(result))))
        return array.reshape(batch, -1, array.shape[-1])

    def _feed(
        self, ids: Ids, sizes: Sequence[int], edit: Callable[[int, object], object]
    ) -> tuple[list[Logits], object]:
        logits, cache = [], None
        with self.step.running(), plainly(self.step):
            for number, (start, end) in enumerate(pairwise([0, *accumulate(sizes)])):
                with their_code(f"step, given {end - start} new id(s) after {start},"):
                    result = self.step.model(self.step.array(self.theirs(ids[:, start:end])), cache)
                own, cache = _logits_and_cache(result)
                logits.append(self.logits(own, len(ids)))
                cache = edit(number, cache)
        return logits, cache


class _Resumed(Subject):
    """The earlier calls are made anew each time, because a step may write into its cache."""

    def __init__(self, step: Subject, make_cache: Callable[[], object]) -> None:
        super().__init__(step.model, step.framework)
        self._make_cache = make_cache

    def run(self, call: Callable[..., Result], *inputs: object, **kwargs: object) -> Result:
        holder = [self._make_cache()]
        for item in contents(holder) if self.framework == "numpy" else ():
            if item.put and isinstance(item.value, np.ndarray):
                item.put(watched(item.value))  # so that writes to the cache are recorded
        resumed = partial(_logits_of, self.model, holder[0])
        return super().run(lambda _, ids: call(resumed, ids), *inputs)


def _logits_of(step: Model, cache: object, ids: Array) -> object:
    return _logits_in(_logits_and_cache(step(ids, cache))[0])


def _logits_in(result: object) -> Array:
    arrays = dict(named_arrays(result))
    array = arrays.get("logits", next(iter(arrays.values()), None))
    if array is None or not np.ndim(array):
        raise InputError(f"expected logits, not {type(result).__name__}")
    return array


def _logits_and_cache(result: object) -> tuple[object, object]:
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    for name in ("cache", "past_key_values", "cache_params"):  # as transformers calls a cache
        if isinstance(result, Mapping) and name in result:
            return result, result[name]
    raise InputError(f"step must return (logits, cache), not {type(result).__name__}")
