"""Configs as people write them: presets, TOML and JSON files, and `key=value` overrides."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from triptych.system.textfiles import refuse_other_formats
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.validated import Validated

LARGEST_FILE = 200_000_000  # bytes
DEEPEST = 100

_NESTS = (dict, list)
_NONES = ("none", "None", "null")
_LONG_DOTTED_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{DEEPEST}}}""")


def read_table(path: Path) -> dict[str, Any]:
    """The keys and values of a JSON file or, under any other suffix, of a TOML file."""
    text, suffix = _read_text(path), path.suffix.lower()
    try:
        table = _parse_json(text) if suffix == ".json" else _parse_toml(text)
        _check_depth(table)
    except RecursionError:
        raise InputError(f"cannot read {path}: it is nested over {DEEPEST} levels deep") from None
    except ValueError as error:
        if suffix in (".json", ".toml"):
            raise InputError(f"cannot read {path}: {_with_the_line(error, text)}") from None
        problem = "is YAML" if suffix in (".yaml", ".yml") else f"is not TOML ({error})"
        raise InputError(
            f"{path} {problem}: Triptych reads TOML and JSON, the latter from a file named .json"
        ) from None
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold keys and values, not a {type(table).__name__}")
    return table


def make_config(fields: Mapping[str, Any]) -> TransformerConfig:
    return TransformerConfig(**with_nones(TransformerConfig, fields))


def with_nones(kind: type[Validated], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Written fields, where "none" stands for the None of an optional one, which TOML lacks."""
    optional = (key for key, x in kind.model_fields.items() if type(None) in get_args(x.annotation))
    return {**fields, **{key: None for key in optional if fields.get(key) in _NONES}}


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Fields from `key=value` strings, as given to `--set`."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, not {assignment!r}")
        overrides[key.strip()] = _parse_value(value.strip())
    return overrides


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} is over the limit of {LARGEST_FILE:,} bytes for TOML or JSON")
        content = path.read_bytes()
        refuse_other_formats(content, str(path))
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _parse_toml(text: str) -> Any:
    if _LONG_DOTTED_KEY.search(text):  # tomllib's time and memory go with the square of its length
        raise RecursionError
    return tomllib.loads(text)


def _with_the_line(error: ValueError, text: str) -> str:
    """A parser names the place. What stands there, a comment or a no-break space, is the cause."""
    if not text.strip():
        return "it is empty"
    place = re.search(r"line (\d+),? column (\d+)", str(error))
    if place is None:
        return str(error)
    line, start = text.split("\n")[int(place[1]) - 1], max(int(place[2]) - 40, 0)
    return f"{error}, near {line[start : start + 60]!r}"


def _check_depth(value: Any) -> None:
    """What a parser only just manages would overflow the stack further on."""
    level = [value]
    for _ in range(DEEPEST + 1):
        inside = (x.values() if isinstance(x, dict) else x for x in level if type(x) in _NESTS)
        if not (level := [item for items in inside for item in items]):
            return
    raise RecursionError


def _parse_value(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text.strip("\"'")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would silently keep the last of two values for one key."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        table[key] = value
    return table
