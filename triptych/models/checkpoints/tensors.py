"""A checkpoint's stored tensors: safetensors or PyTorch files, whole or in shards."""

import pickle
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16, which safetensors needs)
import numpy as np
from jaxtyping import Shaped
from safetensors import SafetensorError, safe_open

from triptych.models.checkpoints.files import Files, is_inside
from triptych.system.config_files import read_table, reading
from triptych_specs.errors import InputError
from triptych_specs.shapes import Shape

if TYPE_CHECKING:
    import torch

Stored = Shaped[np.ndarray, "..."]

FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}

_USUAL_FILES, _INDEX = ("model.safetensors", "pytorch_model.bin"), ".index.json"


class TensorFile(ABC):
    shapes: dict[str, Shape]
    dtypes: dict[str, str]  # those of floating point under NumPy's names

    @abstractmethod
    def read(self, name: str, row: int | None = None) -> Stored:
        """One floating-point tensor, or one row of it, in its stored dtype or a wider one."""

    def equal(self, first: str, second: str) -> bool:
        return first == second or np.array_equal(self.read(first), self.read(second))


class SafetensorsFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._path, self._version = path, _version(path)
        with self._open() as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            self.shapes = {name: tuple(part.get_shape()) for name, part in slices.items()}
            codes = {name: part.get_dtype() for name, part in slices.items()}
        self.dtypes = {name: FLOATS.get(code, code) for name, code in codes.items()}

    def read(self, name: str, row: int | None = None) -> Stored:
        if self.dtypes[name] not in FLOATS.values():
            raise _unsupported(name, self.dtypes[name])
        _check_unchanged(self._path, self._version)
        # Opened anew each time: while it is open, every page that was read stays in memory.
        with self._open() as file:
            return file.get_tensor(name) if row is None else file.get_slice(name)[row]

    def _open(self) -> safe_open:
        with reading(self._path):
            self._path.open("rb").close()  # safetensors reports any failure here as a missing file
            return safe_open(self._path, framework="numpy")


class PytorchFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._path, self._version = path, _version(path)
        with reading(path):
            path.open("rb").close()
        # Files from before PyTorch 1.6 are no archives, and can only be read whole.
        self._whole = None if zipfile.is_zipfile(path) else self._open(mapped=False)
        tensors = self._whole or self._open(mapped=True)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.dtypes = {name: str(x.dtype).removeprefix("torch.") for name, x in tensors.items()}

    def read(self, name: str, row: int | None = None) -> Stored:
        if self._whole is None:
            _check_unchanged(self._path, self._version)
        tensor = (self._whole or self._open(mapped=True))[name]
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise _unsupported(name, str(tensor.dtype))
        tensor = tensor if row is None else tensor[row]
        return (tensor.float() if tensor.itemsize == 2 else tensor.clone()).numpy(force=True)

    def _open(self, mapped: bool) -> "dict[str, torch.Tensor]":
        import torch

        path = self._path
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is damaged, or holds more than tensors: reading it could run code"
            ) from None
        except Exception as error:  # what a damaged file raises depends on where it breaks
            raise InputError(f"{path} is cut off or damaged ({type(error).__name__})") from None
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise InputError(f"{path} is not a plain dictionary of tensors")
        return tensors


class Shards(TensorFile):
    def __init__(self, shards: list[TensorFile]) -> None:
        self._homes = {name: shard for shard in shards for name in shard.shapes}
        self.shapes = {name: shard.shapes[name] for name, shard in self._homes.items()}
        self.dtypes = {name: shard.dtypes[name] for name, shard in self._homes.items()}

    def read(self, name: str, row: int | None = None) -> Stored:
        return self._homes[name].read(name, row)


def open_tensors(files: Files, required: bool, named: object = None) -> TensorFile | None:
    """The stored tensors. Unless they are `required`: None if they are not all at hand.

    `named` is the file that config.json says they are in.
    """
    candidates = [f"{name}{end}" for name in _USUAL_FILES for end in ("", _INDEX)]
    if named is not None:
        if not is_inside(named) or not str(named).removesuffix(_INDEX).endswith(".safetensors"):
            raise InputError(f"transformers_weights names no safetensors file here: {named!r:.80}")
        candidates = [str(named)]
    try:
        paths = _weight_files(files, candidates, download=required)
    except InputError:
        if required:
            raise
        return None
    return Shards([(PytorchFile if x.suffix == ".bin" else SafetensorsFile)(x) for x in paths])


def write_tensors(
    path: Path, tensors: Mapping[str, Stored], metadata: dict[str, str] | None = None
) -> None:
    from safetensors.numpy import save_file

    path.touch()
    mode = path.stat().st_mode
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # safetensors makes its file readable by the owner alone


def _weight_files(files: Files, candidates: list[str], download: bool) -> list[Path]:
    for name in candidates:
        if path := files.find(name, download):
            break
    else:
        raise InputError(f"{files.name} has no weights: no {' or '.join(candidates[::2])}")
    paths = []
    for shard in _shard_names(path) if name.endswith(_INDEX) else [name]:
        if (found := files.find(shard, download)) is None:
            raise InputError(f"{files.name} lacks the shard {shard} that its index names")
        if _is_lfs_pointer(found):
            raise InputError(f"{found} is only a Git LFS pointer: run `git lfs pull`")
        paths.append(found)
    return paths


def _shard_names(index: Path) -> list[str]:
    weight_map = read_table(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise InputError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(weight_map.values()))


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _check_unchanged(path: Path, version: tuple[int, int] | None) -> None:
    if _version(path) != version:
        raise InputError(f"{path} has changed or gone since the model was loaded from it")


def _is_lfs_pointer(path: Path) -> bool:
    """What a clone made without Git LFS holds in place of a large file."""
    with reading(path):
        return path.stat().st_size < 200 and path.read_bytes().startswith(
            b"version https://git-lfs"
        )


def _unsupported(name: str, dtype: str) -> InputError:
    return InputError(f"{name} is stored as {dtype}: quantised weights are not supported")
