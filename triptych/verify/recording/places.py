"""From a stack of frames to the line of their code, and the module, that is running."""

import bisect
import linecache
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType

from triptych.verify.recording.values import Place
from triptych.verify.user_models.arrays import is_a
from triptych.verify.user_models.contents import Item, is_library_file, is_module
from triptych.verify.user_models.subjects import Model, Result

Line = tuple[CodeType, int]

_LAYER_FILE = re.compile(r"[/\\](nn|linen)[/\\]")


@dataclass(eq=False)
class Call:
    """One call of a module or of one of their functions."""

    caller: "Call | None" = None
    function: str = ""
    number: int = 0  # how often its caller had called that function before
    module: str | None = None  # the path of the innermost module, where it is known
    module_class: str = ""  # of a module that a transformation rebuilt, whose path is not known
    callees: Counter[str] = field(default_factory=Counter)

    def chain(self) -> list[str]:
        """Such as ["forward", "block[2]", "attention"]."""
        if self.caller is None:
            return []
        is_repeated = self.caller.callees[self.function] > 1
        return [*self.caller.chain(), self.function + (f"[{self.number}]" if is_repeated else "")]


@dataclass(frozen=True)
class Sighting:
    """A place as it is first seen. Its module's name may depend on what runs later."""

    lines: tuple[Line, ...]  # innermost first
    call: Call


class Locator:
    def __init__(self, contents: Iterable[Item]) -> None:
        modules = [item for item in contents if is_module(item.value)]
        self._paths = {id(item.value): item.path for item in modules}
        self._classes = {
            item.path: {kind.__name__ for kind in type(item.value).__mro__} for item in modules
        }
        self._root = Call()
        self._stack: list[tuple[FrameType, Call]] = []

    def here(self, traced: Sequence[Line] = (), scope: str = "") -> Sighting:
        """Where the model is now. Code that was traced earlier gives its own lines and scope."""
        frames = _frames()
        call = self._enter(frames[::-1])
        lines = [(frame.f_code, frame.f_lineno) for frame in frames]
        if traced:
            lines, call = list(traced), self._traced_call(call, traced, scope)
        theirs = [line for line in lines if not is_library_file(line[0].co_filename)]
        # A model of stock layers alone, or one that a lambda merely calls, is the library's code.
        if all(code.co_name == "<lambda>" for code, _ in theirs):
            theirs = [line for line in lines if _is_stock_layer(line[0])][:1] + theirs
        return Sighting(tuple(theirs[:4]), call)

    def places(self, sightings: list[Sighting], weights: dict[int, str]) -> list[Place]:
        """Each sighting's place. `weights` says which weight was used at which sighting."""
        self._stack.clear()
        uses = sorted(weights)
        places = []
        for index, sighting in enumerate(sightings):
            call, module = sighting.call, sighting.call.module
            if call.module_class:
                at = bisect.bisect(uses, index)
                near = sorted(uses[max(at - 8, 0) : at + 8], key=lambda use: abs(use - index))
                owners = (self._owner(weights[use], call.module_class) for use in near)
                module = next((owner for owner in owners if owner is not None), module)
            places.append(
                _place(sighting.lines, ".".join(call.chain()) if module is None else module)
            )
        return places

    def _enter(self, frames: list[FrameType]) -> Call:
        kept = 0
        while kept < min(len(frames), len(self._stack)) and frames[kept] is self._stack[kept][0]:
            kept += 1
        del self._stack[kept:]
        call = self._stack[-1][1] if self._stack else self._root
        for frame in frames[kept:]:
            call = self._called(call, frame)
            self._stack.append((frame, call))
        return call

    def _called(self, caller: Call, frame: FrameType) -> Call:
        code = frame.f_code
        owner: Model = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if is_a(owner, "flax.linen", "Module"):
            return Call(module=".".join(owner.path)) if owner.scope else caller
        if id(owner) in self._paths:
            return Call(module=self._paths[id(owner)])
        if is_module(owner):
            return Call(module=caller.module, module_class=type(owner).__name__)
        is_in_module = caller.module is not None or caller.module_class
        if is_in_module or is_library_file(code.co_filename) or code.co_name.startswith("<"):
            return caller
        is_called_object = owner is not None and code.co_name in ("__call__", "forward")
        name = type(owner).__name__ if is_called_object else code.co_name
        caller.callees[name] += 1
        return Call(caller, name, caller.callees[name] - 1)

    def _traced_call(self, caller: Call, traced: Sequence[Line], scope: str) -> Call:
        if scope:
            return Call(module=scope)
        known = set().union(*self._classes.values()) - {"Module", "Pytree", "object"}
        classes = (code.co_qualname.split(".")[-2:][0] for code, _ in traced)
        name = next((name for name in classes if name in known), None)
        return Call(module=caller.module, module_class=name) if name else caller

    def _owner(self, weight: str, module_class: str) -> str | None:
        """The innermost module of that class which holds the weight."""
        while weight:
            weight = weight.rpartition(".")[0]
            if module_class in self._classes.get(weight, ()):
                return weight
        return None


def outermost(function: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """Call their model. Frames outside this call are no part of it."""
    return function(*args, **kwargs)


def _frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not outermost.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def _is_stock_layer(code: CodeType) -> bool:
    return code.co_name in ("forward", "__call__") and bool(_LAYER_FILE.search(code.co_filename))


def _place(lines: tuple[Line, ...], module: str) -> Place:
    if not lines:
        return Place(module=module)
    (code, line), *callers = lines
    source = linecache.getline(code.co_filename, line).strip()
    named = tuple(f"{caller.co_filename}:{number}" for caller, number in callers)
    return Place(code.co_filename, line, source, module, named)
