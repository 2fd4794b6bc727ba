"""An experiment for each concept: a function of its name, whose docstring asks the question."""

import inspect
from dataclasses import dataclass
from functools import cache

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.course.experiments import modern, paper
from triptych.system import terminal
from triptych.system.display import Displayable
from triptych_specs.scalars import python_value

EXPERIMENTS = {
    name.replace("_", "-"): function
    for module in (paper, modern)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__
}


@dataclass(frozen=True, repr=False)
class Finding(Displayable):
    question: str
    columns: dict[str, list[float | str]]  # the first says what each row is
    sentence: str

    @property
    def headers(self) -> list[str]:
        return list(self.columns)

    @property
    def cells(self) -> list[list[str]]:
        return [[*map(_cell, row)] for row in zip(*self.columns.values(), strict=True)]

    def to_dict(self) -> dict[str, object]:
        return dict(vars(self))

    def __rich__(self) -> RenderableType:
        table = terminal.table(*self.headers)
        for row in self.cells:
            table.add_row(*row)
        return Group(Text(f"{self.question}\n"), table, Text(f"\n{self.sentence}"))


@cache
def run_experiment(concept: str) -> Finding:
    table, sentence = EXPERIMENTS[concept]()
    columns = {header: [*map(python_value, column)] for header, column in table.items()}
    return Finding(" ".join(str(EXPERIMENTS[concept].__doc__).split()), columns, sentence)


def _cell(value: float | str) -> str:
    """Three digits, and nothing as small as float64's rounding, which varies with the machine."""
    if isinstance(value, float):
        return f"{round(value, 9):.3g}" if abs(value) < 999 else f"{value:,.0f}"
    return value if isinstance(value, str) else f"{value:,}"
