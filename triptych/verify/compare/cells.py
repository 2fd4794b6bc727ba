"""How a comparison's tables show what is within tolerance and what is not."""

import math

from rich.text import Text

BAD = "bold red"


def figure(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "not finite"


def error_cell(error: float, limit: float) -> Text:
    return Text(figure(error), "" if error <= limit else BAD)


def verdict(sentence: str, ok: bool) -> Text:
    return Text(sentence, "bold green" if ok else BAD)
