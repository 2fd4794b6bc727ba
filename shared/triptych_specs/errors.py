"""The one error that means "the input is wrong", and help with wording it."""

import difflib
from collections.abc import Iterable
from numbers import Integral


class InputError(ValueError):
    """Bad input. The message is one line that names the cause."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suffix for a message that names the nearest known word, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def first_few(names: Iterable[str], limit: int = 3) -> str:
    """A list that stays on one line: "a, b, c and 4 more"."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def require_at_least(minimum: int, **values: int | None) -> None:
    """Refuse any named value that is given and is not a whole number of at least `minimum`."""
    for name, value in values.items():
        if value is None:
            continue
        if not _is_whole(value) or value < minimum:
            raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def require_at_most(maximum: int, **values: int | None) -> None:
    """Refuse any named value that is given and is over a stated limit."""
    for name, value in values.items():
        if value is not None and value > maximum:
            raise InputError(f"{name} must be at most {maximum:,}, not {value:,}")


def _is_whole(value: object) -> bool:
    """NumPy registers its integers as `Integral`."""
    return isinstance(value, Integral) and not isinstance(value, bool)
