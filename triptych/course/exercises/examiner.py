"""Runs a learner's functions, in a process of its own, and prints a line of JSON for each mark."""

import faulthandler
import importlib
import io
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import FrameType
from typing import Any, TextIO

import numpy as np

from triptych.course.exercises import cases
from triptych.course.exercises.folder import MODULES, framework_in
from triptych.verify.agreement import TOLERANCES, relative_error
from triptych.verify.diff import diff
from triptych.verify.user_models import arrays
from triptych_specs.errors import InputError

OURS = ("triptych", "triptych_specs", "impl_numpy", "impl_torch", "impl_flax", "examples")


class Printed(io.StringIO):
    def write(self, text: str) -> int:
        return super().write(text[: max(1000 - self.tell(), 0)])  # a loop may print for ever


class Examiner:
    def __init__(self, folder: Path, seconds: float, endless: list[str], channel: TextIO) -> None:
        self.folder, self.seconds, self.endless, self.channel = folder, seconds, endless, channel
        self.framework = framework_in(folder)
        self.theirs(np.zeros(1))  # so that importing the framework is not timed

    def examine(self, name: str) -> None:
        """The last report counts, so the first is for an answer that ends this process."""
        printed, file = Printed(), self.folder / f"{MODULES[name]}.py"

        def report(status: str, message: str = "") -> None:
            mark = [name, file.name, status, message, printed.getvalue()]
            print(json.dumps(mark), file=self.channel, flush=True)

        report("stopped")
        for case in getattr(cases, name)() if file.exists() else ():
            given = self.theirs(case.arguments)
            try:
                with self.watching(printed):
                    function = getattr(importlib.import_module(file.stem), name)
                    result = case.call(function, *given)
                fault = self.fault_in(result, given, case)
            except BaseException as error:
                return report(*self.failure(error, file, case))
            if fault:
                report("wrong", message := f"Given {case.about}, {fault}.")
                with suppress(InputError), self.watching(Printed(), hidden=()):
                    if fault.startswith("its error"):
                        report("wrong", message + self.clues(function, case, file))
                return None
        return report("right") if file.exists() else report("blank", "The file is missing.")

    def theirs(self, tree: Any) -> Any:
        return arrays.map_arrays(lambda x: arrays.from_numpy(_single(x), self.framework), tree)

    @contextmanager
    def watching(self, printed: Printed, hidden: tuple[str, ...] = OURS) -> Iterator[None]:
        """Against the clock, and without our implementations to call on."""
        ours = {k: sys.modules.pop(k) for k in list(sys.modules) if k.split(".")[0] in hidden}
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        faulthandler.dump_traceback_later(min(self.seconds, 10**6), file=self.channel, exit=True)
        sys.settrace(self.skip_endless if self.endless else None)
        try:
            with redirect_stdout(printed), redirect_stderr(printed):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            sys.modules.update(ours)

    def skip_endless(self, frame: FrameType, *_: object) -> None:
        """An answer that was stopped counts as a blank, so that its callers do not wait again."""
        if f"{os.path.split(frame.f_code.co_filename)[1]}:{frame.f_code.co_name}" in self.endless:
            raise NotImplementedError

    def fault_in(self, result: object, given: tuple[Any, ...], case: cases.Case) -> str:
        if arrays.framework_of(result) != self.framework:
            return f"it returns {type(result).__name__}, and not a {self.framework} array"
        now = dict(arrays.named_arrays(arrays.map_arrays(arrays.to_numpy, given)))
        before = arrays.named_arrays(arrays.map_arrays(_single, case.arguments))
        if not all(np.array_equal(now.get(path, ()), x) for path, x in before):
            return "it changes an argument in place, which its caller still needs"
        actual, wanted = arrays.to_numpy(result), case.reference(case.arguments[0])
        if actual.shape != wanted.shape:
            return f"its result has the shape {actual.shape}, and not {wanted.shape}"
        if (actual.dtype == bool) != (wanted.dtype == bool) or actual.dtype.kind not in "bf":
            return f"its result is {actual.dtype}, and not {_single(wanted).dtype}"
        if not np.isfinite(actual).all():
            return "its result holds NaN or infinity"
        if wanted.dtype == bool:
            wrong = np.count_nonzero(actual != wanted)
            return f"{wrong} of its {wanted.size} entries are wrong" if wrong else ""
        error, limit = relative_error(actual, wanted), TOLERANCES["float32"].intermediate
        return f"its error is {error:.2g}, where rounding allows {limit:g}" if error > limit else ""

    def clues(self, function: Callable[..., object], case: cases.Case, file: Path) -> str:
        """What `diff` sees: the line where the difference starts, and what it looks like."""
        first, rest = _single(case.arguments[0]), self.theirs(case.arguments[1:])
        sides = case.reference, lambda x: case.call(function, x, *rest)
        found = diff(*sides, first, frameworks=("numpy", self.framework))
        at = found.first and found.first.port
        places = [f"{at.file}:{at.line}", *at.callers] if at else []
        lines = re.findall(rf"{file.name}:(\d+)", " ".join(places))[:1]
        clues = [f" It parts from the reference at line {n}, or just before." for n in lines]
        # How to rearrange the values would be the answer.
        return "".join(clues + [f" {re.sub(', port = .*', '.', x.text)}" for x in found.patterns])

    def failure(self, error: BaseException, file: Path, case: cases.Case) -> tuple[str, str]:
        places = [(x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__)]
        places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        own = [(Path(name).name, n) for name, n in places if Path(name).parent == self.folder]
        where = " in {}, line {}".format(*own[-1]) if own else ""
        if isinstance(error, NotImplementedError) and not error.args and own:
            return "blank", "" if own[-1][0] == file.name else f"It needs {own[-1][0]} first."
        if isinstance(error, ImportError) and str(error.name).split(".")[0] in OURS:
            return "wrong", f"It imports {error.name}{where}. Write it without Triptych's code."
        words = str(getattr(error, "msg", error)).partition("\n")[0]
        given = f"Given {case.about}, it" if file.stem in sys.modules else "Importing it"
        return "wrong", f"{given} raises {type(error).__name__}{where}: {words}"


def _single(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype.kind == "f" else x


if __name__ == "__main__":
    seconds, names, endless = json.loads(sys.argv[2])
    examiner = Examiner(Path(sys.argv[1]), seconds, endless, os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # native code and child processes write past `sys.stdout`
    sys.path.append(sys.argv[1])
    for exercise in names:
        examiner.examine(exercise)
