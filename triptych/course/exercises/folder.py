"""A learner's folder: a file for each exercise, and one that names their framework."""

import os
import re
import textwrap
import tomllib
from contextlib import suppress
from importlib import resources
from pathlib import Path

from triptych.system.config_files import read_table
from triptych.verify.user_models.arrays import Framework
from triptych_specs.errors import InputError, did_you_mean

STUBS = tomllib.loads((resources.files(__package__) / "stubs.toml").read_text(encoding="utf-8"))
MODULES = {name: f"ex{number:02}_{name}" for number, name in enumerate(STUBS, start=1)}

_SETTINGS = "exercises.toml"
_NAMES: dict[str, Framework] = {"numpy": "numpy", "torch": "torch", "jax": "jax", "flax": "jax"}
_IMPORTS = {"numpy": "numpy as np", "torch": "torch", "jax": "jax.numpy as jnp"}


def exercises(folder: str | os.PathLike[str], framework: str | None = None) -> list[Path]:
    """Write a blank for each exercise that the folder lacks, and return the new files.

    `framework` is "numpy", "torch" or "jax". By default it is the folder's own, or else NumPy.
    """
    folder = Path(folder).expanduser()
    own = framework_in(folder) if (folder / _SETTINGS).exists() else None
    chosen = _named(framework or own or "numpy")
    if own not in (None, chosen):
        raise InputError(f"{folder} holds exercises in {own}: choose another folder for {chosen}")
    texts = {f"{module}.py": _stub(name, chosen) for name, module in MODULES.items()}
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for name, text in {_SETTINGS: f'framework = "{chosen}"\n', **texts}.items():
        with suppress(FileExistsError), (folder / name).open("x", encoding="utf-8") as file:
            file.write(text)
            written.append(folder / name)
    return written


def framework_in(folder: Path) -> Framework:
    if not (folder / _SETTINGS).is_file():
        raise InputError(f"{folder} has no {_SETTINGS}: start with `triptych exercises {folder}`")
    return _named(read_table(folder / _SETTINGS).get("framework"))


def exercise_named(given: str) -> str:
    key = re.sub(r"^ex\d+_|^(ex)?0*", "", Path(str(given)).stem.lower().replace("-", "_"))
    for number, name in enumerate(STUBS, start=1):
        if key in (name, str(number)):
            return name
    raise InputError(f"no exercise {given!r}{did_you_mean(key, STUBS)}")


def _named(framework: object) -> Framework:
    if (name := str(framework).lower().replace("pytorch", "torch")) not in _NAMES:
        raise InputError(f"the framework must be numpy, torch or jax, not {framework!r}")
    return _NAMES[name]


def _stub(name: str, framework: Framework) -> str:
    stub = STUBS[name]
    uses = "".join(f"from {MODULES[used]} import {used}\n" for used in stub.get("uses", []))
    body = textwrap.indent(f'"""{stub["task"]}"""\nraise NotImplementedError\n', "    ")
    header = f"# Lesson: `triptych show {stub['lesson']}`\n\nimport {_IMPORTS[framework]}\n{uses}"
    return f"{header}\n\ndef {name}({stub['arguments']}):\n{body}"
