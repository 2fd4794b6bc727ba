"""Configs as people write them: presets, TOML and JSON files, and `key=value` overrides."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.validated import Validated

LARGEST_FILE = 200_000_000  # bytes

Table = dict[str, Any]  # keys and values as a file has them, not yet checked

_NONES = ("none", "None", "null")


def read_table(path: Path) -> Table:
    """The keys and values of a JSON file or, under any other suffix, of a TOML file."""
    with reading(path):
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} is over the limit of {LARGEST_FILE:,} bytes for TOML or JSON")
        text = path.read_text(encoding="utf-8-sig")
    is_json = path.suffix.lower() == ".json"
    try:
        table = json.loads(text, object_pairs_hook=_no_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json else "TOML (JSON is read from a file named .json)"
        raise InputError(f"cannot read {path} as {kind}: {_with_the_line(error, text)}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold keys and values, not a {type(table).__name__}")
    return table


def write_json(path: Path, table: Table) -> None:
    path.write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """The libraries that parse files raise plain exceptions, which do not name the file."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from None
    except Exception as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from None


def make_config(fields: Mapping[str, object]) -> TransformerConfig:
    return TransformerConfig(**with_nones(TransformerConfig, fields))


def with_nones(kind: type[Validated], fields: Mapping[str, object]) -> Table:
    """Written fields, where "none" stands for the None of an optional one, which TOML lacks."""
    optional = (key for key, x in kind.model_fields.items() if type(None) in get_args(x.annotation))
    return {**fields, **{key: None for key in optional if fields.get(key) in _NONES}}


def parse_overrides(assignments: Iterable[str]) -> Table:
    """Fields from `key=value` strings, as given to `--set`."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, not {assignment!r}")
        overrides[key.strip()] = _parse_value(value.strip())
    return overrides


def _with_the_line(error: Exception, text: str) -> str:
    """A parser names the place. What stands there, a comment or a no-break space, is the cause."""
    if not text.strip():
        return "it is empty"
    place = re.search(r"line (\d+),? column (\d+)", str(error))
    if place is None:
        return str(error)
    line, start = text.split("\n")[int(place[1]) - 1], max(int(place[2]) - 40, 0)
    return f"{error}, near {line[start : start + 60]!r}"


def _parse_value(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text.strip("\"'")


def _no_repeats(pairs: list[tuple[str, object]]) -> Table:
    """JSON would silently keep the last of two values for one key."""
    table: Table = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        table[key] = value
    return table
