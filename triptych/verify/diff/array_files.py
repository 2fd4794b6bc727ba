"""Reading arrays that somebody saved: inputs, or the tensors that a port dumped."""

import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from triptych.models.running.backends import HostArray
from triptych.system.memory import require_memory
from triptych_specs.errors import InputError

_DAMAGE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, SafetensorError)


def read_arrays(path: Path) -> dict[str, HostArray]:
    """Those of a safetensors file, an .npz, an .npy, or a folder of .npy files."""
    if not path.exists():
        raise InputError(f"no such file: {path}")
    arrays: dict[str, HostArray] = {}
    for file in sorted(path.rglob("[!.]*.npy")) if path.is_dir() else [path]:
        name = file.relative_to(path).as_posix().removesuffix(".npy") if path.is_dir() else "arr_0"
        try:
            arrays |= _read(file, name)
        except InputError:
            raise
        except _DAMAGE:
            raise InputError(f"{file} holds no arrays of numbers, nor a whole capture") from None
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    # NumPy's files have no name for bfloat16, and hold it as two raw bytes.
    return {k: x.view(ml_dtypes.bfloat16) if x.dtype == "V2" else x for k, x in arrays.items()}


def _read(file: Path, name: str) -> dict[str, HostArray]:
    require_memory(2 * file.stat().st_size, "use smaller arrays")
    if file.suffix == ".safetensors":
        return load_file(file)
    if isinstance(stored := np.load(file), np.ndarray):
        return {name: stored}
    with stored:
        require_memory(sum(item.file_size for item in stored.zip.infolist()), "use smaller arrays")
        return {key: np.asarray(stored[key]) for key in stored}
