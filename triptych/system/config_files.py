"""Configs as people write them: presets, TOML and JSON files, and `key=value` overrides."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

_OPTIONAL_FIELDS = [
    name
    for name, field in TransformerConfig.model_fields.items()
    if type(None) in get_args(field.annotation)
]


def read_table(path: Path) -> dict[str, Any]:
    """The keys and values of a JSON file or, under any other suffix, of a TOML file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            table = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            table = tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from None
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold keys and values, not a {type(table).__name__}")
    return table


def make_config(fields: Mapping[str, Any]) -> TransformerConfig:
    """A config from written fields, where "none" stands for None, which TOML lacks."""
    fields = dict(fields)
    fields |= {key: None for key in _OPTIONAL_FIELDS if fields.get(key) in ("none", "None", "null")}
    return TransformerConfig(**fields)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Fields from `key=value` strings, as given to `--set`."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, not {assignment!r}")
        overrides[key.strip()] = _parse_value(value.strip())
    return overrides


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
