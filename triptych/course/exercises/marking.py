"""`mark`: which of a learner's answers are right, and what is wrong with the others."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from triptych.course.exercises.folder import MODULES, framework_in
from triptych.system.display import Displayable
from triptych.system.terminal import printable
from triptych_specs.errors import InputError, did_you_mean, require_at_least

_STYLES = {"right": "green", "wrong": "red", "stopped": "red", "blank": "dim", "unmarked": "dim"}
_QUICK_JAX = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


class Mark(NamedTuple):
    exercise: str
    file: str
    status: str = "unmarked"
    message: str = ""
    printed: str = ""


@dataclass(frozen=True, repr=False)
class Marks(Displayable):
    marks: list[Mark]

    @property
    def ok(self) -> bool:
        return all(x.status == "right" for x in self.marks)

    def to_dict(self) -> dict[str, object]:
        return {"ok": self.ok, "marks": [x._asdict() for x in self.marks]}

    def __rich__(self) -> RenderableType:
        left = [x.file for x in self.marks if x.status != "right"]
        score = f"{len(self.marks) - len(left)} of {len(self.marks)} right."
        lines: list[RenderableType] = [Text(f"{score} Next: {left[0]}" if left else score, "bold")]
        for x in self.marks:
            lines.append(Text(f"{x.status:9}{x.file}", _STYLES[x.status]))
            notes = [x.message, *(f"printed: {line}" for line in x.printed.splitlines()[:12])]
            lines += [Padding(Text(printable(note)), (0, 0, 0, 9)) for note in notes if note]
        return Group(*lines)


def mark(folder: str | os.PathLike[str], *names: str, time_limit: int = 20) -> Marks:
    """Mark the answers in a folder of exercises, or only those named, against the reference.

    A call that takes over `time_limit` seconds is stopped, and later exercises stay unmarked.
    """
    folder = Path(folder).expanduser().resolve()
    framework_in(folder)
    require_at_least(1, time_limit=time_limit)
    chosen = [re.sub(r"^ex\d+_", "", Path(name).stem).replace("-", "_") for name in names]
    for name in set(chosen) - set(MODULES):
        raise InputError(f"no exercise {name!r}{did_you_mean(name, MODULES)}")
    marks = {name: Mark(name, f"{MODULES[name]}.py") for name in chosen or MODULES}
    # -B, because cached bytecode would hide an edit that was made within the same second.
    command = [sys.executable, "-BPm", f"{__package__}.examiner", str(folder), str(time_limit)]
    environment = os.environ | _QUICK_JAX | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run([*command, *marks], input=b"", capture_output=True, env=environment)
    output = done.stdout.decode(errors="replace")
    assert output, done.stderr.decode(errors="replace")  # it reports before it runs their code
    marks |= {x[0]: Mark(*x) for x in map(json.loads, re.findall(r"^\[.*", output, re.M))}
    message = f"It ended Python, with the status {done.returncode}."
    if re.search("^Timeout", output, re.M):  # the traceback follows, innermost call first
        place = re.search(r'(ex\d+_\w+\.py)", (line \d+)', output)
        where = f" in {place[1]}, {place[2]}" if place else ""
        message = f"It was still running{where} after {time_limit} s. Is a loop endless?"
    marks |= {k: x._replace(message=message) for k, x in marks.items() if x.status == "stopped"}
    return Marks([*marks.values()])
