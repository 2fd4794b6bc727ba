"""Recording a library that has no hook, by wrapping its functions for the time of one call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from unittest import mock

from triptych.verify.recording.tape import Tape
from triptych.verify.user_models.contents import Item

Function = Callable[..., object]
Patch = tuple[object, str, object]  # a module or a class, a name in it, and what takes its place

_TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)


@contextlib.contextmanager
def wrapped(
    tape: Tape, patches: Iterable[Patch], held: Iterable[tuple[Item, object]]
) -> Iterator[None]:
    """`held` pairs what a model holds with what takes its place. All is put back on exit."""
    with contextlib.ExitStack() as stack:
        for item, replacement in held:
            if item.put:
                stack.callback(item.put, item.value)
                item.put(replacement)
        for home, name, wrapper in list(patches):
            stack.enter_context(mock.patch.object(home, name, wrapper))
        stack.callback(_TAPE.reset, _TAPE.set(tape))
        yield


@contextlib.contextmanager
def operation() -> Iterator[Tape | None]:
    """This thread's tape, if it has one. The operations inside an operation have none."""
    tape, token = _TAPE.get(), _TAPE.set(None)
    try:
        yield tape
    finally:
        _TAPE.reset(token)
