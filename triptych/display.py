"""A base for results, so that one description serves the terminal, `print` and notebooks."""

import io
from abc import ABC, abstractmethod
from typing import Any

from rich.console import RenderableType

from triptych.terminal import console


class Displayable(ABC):
    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""

    @abstractmethod
    def __rich__(self) -> RenderableType:
        """Tables and text."""

    def __repr__(self) -> str:
        text = io.StringIO()
        console(file=text, width=80, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
