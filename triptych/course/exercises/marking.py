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

from triptych.course.exercises.folder import MODULES, exercise_named, framework_in
from triptych.system.display import Displayable
from triptych.system.terminal import printable
from triptych_specs.errors import require_at_least

_STYLES = {"right": "green", "wrong": "red", "stopped": "red", "blank": "dim"}
_QUICK_JAX = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


class Mark(NamedTuple):
    exercise: str
    file: str
    status: str = ""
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

    Name an exercise as "rotate", "10" or its file. A call is stopped after `time_limit` seconds.
    """
    folder = Path(folder).expanduser().resolve()
    if folder.is_file():
        folder, names = folder.parent, (folder.name, *names)
    framework_in(folder)
    require_at_least(1, time_limit=time_limit)
    marks = {x: Mark(x, f"{MODULES[x]}.py") for x in [*map(exercise_named, names)] or MODULES}
    endless: list[str] = []
    while left := [name for name, x in marks.items() if not x.status]:
        marks |= {x.exercise: x for x in _examine(folder, time_limit, left, endless)}
    return Marks([*marks.values()])


def _examine(folder: Path, seconds: int, names: list[str], endless: list[str]) -> list[Mark]:
    """Marks, until an answer ends the process. If it ran out of time, it is added to `endless`."""
    # -B, because cached bytecode would hide an edit that was made within the same second.
    command = [sys.executable, "-BPm", f"{__package__}.examiner", str(folder)]
    command.append(json.dumps([seconds, names, endless]))
    environment = os.environ | _QUICK_JAX | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(command, input=b"", capture_output=True, env=environment)
    output = done.stdout.decode(errors="replace")
    assert output, done.stderr.decode(errors="replace")  # it reports before it runs their code
    *marks, last = (Mark(*json.loads(x)) for x in re.findall(r"^\[.*", output, re.M))
    message = f"It ended Python, with the status {done.returncode}."
    if last.status == "stopped" and re.search("^Timeout", output, re.M):
        calls = re.findall(r'(ex\d+_\w+\.py)", (line \d+) in (\S+)', output)  # innermost first
        endless += [f"{file}:{function}" for file, _, function in calls[-1:]]
        where = " in {}, {}".format(*calls[0]) if calls else ""
        message = f"It was still running{where} after {seconds} s. Is a loop endless?"
    return [*marks, last._replace(message=message) if last.status == "stopped" else last]
