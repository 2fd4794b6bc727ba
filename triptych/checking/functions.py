"""Checking a port that is a function."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from triptych.checking.diagnosis import diagnose
from triptych.checking.port import Forward, Port, their_code
from triptych.checking.result import Diagnosis
from triptych.loading.sources import ModelName, load_config
from triptych.output.terminal import Progress, quiet
from triptych_specs.errors import InputError, did_you_mean, require_at_least
from triptych_specs.scalars import with_python_numbers


@with_python_numbers
def check(
    forward: Forward, config: ModelName = "tiny", *, seed: int = 0, progress: Progress = quiet
) -> Diagnosis:
    """Compare `forward(config, weights, src, tgt)` with the reference, and say why it differs.

    It gets float32 weights and integer ids as NumPy arrays, with None for an absent stack. It
    returns the output as any framework's array, or a dict of trace names that includes "output".
    `config` is a `TransformerConfig`, or anything that `load_config` takes.
    """
    if hasattr(forward, "named_parameters") or hasattr(forward, "iter_modules"):
        raise InputError("check takes a function: for a model, use check_module")
    if not callable(forward):
        raise InputError(f"forward must be a function, not {type(forward).__name__}")
    require_at_least(0, seed=seed)
    return diagnose(Port(forward), load_config(config), seed, progress, {})[0]


def assert_matches(forward: Forward, config: ModelName = "tiny", *, seed: int = 0) -> None:
    """Raise an `AssertionError` that holds the diagnosis, unless `check` finds agreement."""
    __tracebackhide__ = True
    result = check(forward, config, seed=seed)
    if not result.ok:
        raise AssertionError(str(result))


@contextlib.contextmanager
def imported(target: str) -> Iterator[Forward]:
    """The function that FILE.py:FUNCTION names. Meanwhile the file can import its siblings."""
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"name the port as FILE.py:FUNCTION, not {target!r}")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"no such file: {file}")
    module_name = path.stem if path.stem not in sys.modules else f"_port_{path.stem}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    search_path, arguments, loaded = sys.path[:], sys.argv, set(sys.modules)
    sys.path.insert(0, str(path.parent))
    sys.argv, sys.modules[module_name] = [file], module
    try:
        with their_code(f"importing {file}", echo=True):
            spec.loader.exec_module(module)
        functions = [key for key, value in vars(module).items() if callable(value)]
        if name not in functions:
            raise InputError(f"{file} has no function {name!r}{did_you_mean(name, functions)}")
        yield getattr(module, name)
    finally:
        sys.path[:], sys.argv = search_path, arguments
        for new in set(sys.modules) - loaded:
            if Path(vars(sys.modules[new]).get("__file__") or "").parent == path.parent:
                del sys.modules[new]
