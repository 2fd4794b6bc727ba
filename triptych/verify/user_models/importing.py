"""What FILE.py:NAME names."""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

from triptych.verify.user_models.contents import is_module
from triptych.verify.user_models.crashes import their_code
from triptych.verify.user_models.subjects import Model
from triptych_specs.errors import InputError, did_you_mean


@contextlib.contextmanager
def imported(*targets: str) -> Iterator[list[Model]]:
    """The function or model that each FILE.py:NAME names. Meanwhile they can import siblings.

    A file that is named twice runs once.
    """
    search_path, arguments, loaded = sys.path[:], sys.argv, set(sys.modules)
    files: dict[Path, dict[str, object]] = {}
    try:
        found = []
        for target in targets:
            file, name = _parts(target)
            path = Path(file).expanduser().resolve()
            if path not in files:
                _forget_namesakes(path.parent, {other.parent for other in files}, loaded)
                files[path] = _run(path, file)
            names = [key for key, value in files[path].items() if callable(value)]
            if name not in names:
                hint = did_you_mean(name, names)
                raise InputError(f"{file} has no function or model {name!r}{hint}")
            found.append(files[path][name])
        yield found
    finally:
        sys.path[:], sys.argv = search_path, arguments
        for name in _modules_from({path.parent for path in files}, loaded):
            del sys.modules[name]


def model_from(value: Model, name: str) -> Model | None:
    """The module that it is, or that it builds when called with no arguments. None for a port."""
    if is_module(value):
        return value
    parameters = inspect.signature(value).parameters.values()
    if not isinstance(value, type) and any(x.default is x.empty for x in parameters):
        return None
    with their_code(name, echo=True):
        built = value()
    if not is_module(built):
        kind = type(built).__name__
        raise InputError(f"{name} takes no arguments, but returned no model: {kind}")
    return built


def _parts(target: str) -> tuple[str, str]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"name the function or model as FILE.py:NAME, not {target!r}")
    if not Path(file).expanduser().is_file():
        raise InputError(f"no such file: {file}")
    return file, name


def _run(path: Path, file: str) -> dict[str, object]:
    earlier = sys.modules.get(path.stem)
    name = f"_port_{path.stem}" if earlier else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    sys.argv, sys.modules[name] = [file], module
    try:
        with their_code(f"importing {file}", echo=True):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return vars(module)


def _forget_namesakes(folder: Path, others: set[Path], loaded: set[str]) -> None:
    """Two folders may each have a `layers.py`, and the second must not get the first's."""
    for name in _modules_from(others - {folder}, loaded):
        if (folder / f"{name}.py").exists():
            del sys.modules[name]


def _modules_from(folders: set[Path], loaded: set[str]) -> list[str]:
    return [
        name
        for name in set(sys.modules) - loaded
        if Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "").parent in folders
    ]
