"""A program written against a release still observes what it observed then."""

import json
import math
from pathlib import Path

import pytest

from tests.release import program_12c6f0a, program_ab6f73f

PROGRAMS = {"12c6f0a": program_12c6f0a, "ab6f73f": program_ab6f73f}


def recorded(program, use):
    lines = Path(program.__file__).with_suffix(".jsonl").read_text("utf-8").splitlines()
    return {key: value for name, key, value in map(json.loads, lines) if name == use}


def differences(then, now, place=""):
    """What has gone or changed. A table may gain keys, and a float may round differently."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key in now:
                yield from differences(value, now[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is gone"
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    elif not is_same(then, now, is_setting=place.endswith(SETTINGS) or "tolerance" in place):
        yield f"{place} was {then!r}, and is {now!r}"


# These are small, but are given and not computed, so they have no rounding to allow for.
SETTINGS = ("eps", "epsilon", "default")


def is_same(then, now, is_setting):
    if isinstance(then, float) and isinstance(now, float):
        return math.isclose(then, now, rel_tol=1e-5, abs_tol=0 if is_setting else 1e-5)
    return type(then) is type(now) and then == now


@pytest.mark.parametrize(
    ("program", "name"),
    [
        pytest.param(program, name, marks=[pytest.mark.slow] * slow, id=f"{release}-{name}")
        for release, program in PROGRAMS.items()
        for name, (_, slow) in program.USES.items()
    ],
)
def test_a_released_use_gives_what_it_gave(program, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    then, (use, _) = recorded(program, name.partition("-")[0]), program.USES[name]
    assert then, "this use has not been recorded"
    assert list(differences(then, json.loads(json.dumps(use())))) == []


@pytest.mark.parametrize(
    ("now", "allowed"),
    [
        ({"new": 1, "sizes": [2, 0.5000001], "eps": 1e-6}, True),
        ({"sizes": [2, 0.5]}, False),
        ({"sizes": [2, 0.501], "eps": 1e-6}, False),
        ({"sizes": [2, 0.5, 1], "eps": 1e-6}, False),
        ({"sizes": [2.0, 0.5], "eps": 1e-6}, False),
        ({"sizes": [2, 0.5], "eps": 1e-7}, False),
    ],
)
def test_additions_pass_and_removals_and_changes_fail(now, allowed):
    assert any(differences({"sizes": [2, 0.5], "eps": 1e-6}, now)) != allowed
