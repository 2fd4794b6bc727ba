"""The arrays that a model's result holds, each under a name such as "states.0"."""

from collections.abc import Iterator, Mapping

import numpy as np

from triptych.verify.user_models.arrays import Array, framework_of, is_a, is_float, joined, to_numpy

# Marks the names of the keys and values that transformers returns unless it is told not to.
UNASKED = "Cache"


def named_outputs(
    result: object, path: str = "", within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Array]]:
    """A list of numbers is one output, and so is a text. An object's attributes are outputs."""
    if framework_of(result) or isinstance(result, int | float | complex):
        yield path, result
    elif isinstance(result, str):
        yield path, np.frombuffer(result.encode(errors="replace"), np.uint8)
    elif (numbers := _as_one_array(result)) is not None:
        yield path, numbers
    elif id(result) not in within:
        is_cache = is_a(result, "transformers.cache_utils", "Cache")
        path = joined(path, UNASKED) if is_cache else path
        for key, item in _members(result):
            for name, output in named_outputs(item, joined(path, key), (*within, id(result))):
                if not is_cache or (np.ndim(output) > 1 and all(np.shape(output))):
                    yield name, output


def _members(result: object) -> list[tuple[object, object]]:
    if isinstance(result, Mapping):
        return list(result.items())
    if isinstance(result, list | tuple):
        return list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if callable(result):  # a model that is handed back is no output
        return []
    names = getattr(result, "__dataclass_fields__", None) or getattr(result, "__dict__", ())
    return [(name, getattr(result, name, None)) for name in names if not name.startswith("_")]


def _as_one_array(items: object) -> np.ndarray | None:
    """What `tolist` gave, or ids that were gathered one by one. A tuple of floats stays several."""
    if not isinstance(items, list | tuple) or hasattr(items, "_fields"):
        return None
    rows: list[np.ndarray] = []
    for item in items:
        is_id = bool(framework_of(item)) and not item.ndim and not is_float(item)
        is_number = is_id or isinstance(item, int) or (type(item), type(items)) == (float, list)
        row = to_numpy(item) if is_number else _as_one_array(item) if type(items) is list else None
        if row is None or (rows and row.shape != rows[0].shape):
            return None
        rows.append(row)
    return np.array(rows) if rows else None
