"""The inputs of `triptych diff`: a text, a file of arrays, a capture's own, or random ids."""

import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Batch, random_batch
from triptych.models.sources import load_config, resolve
from triptych.models.text_batches import teacher_forced_batch
from triptych.system.memory import require_memory
from triptych.verify.diff.sides import given_inputs, names_a_capture
from triptych.verify.recording.runs import Inputs
from triptych_specs.errors import InputError

_RANDOM_LENGTH = 12


def is_code(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


def command_inputs(
    sides: list[str], text: str | None, file: Path | None, tokenizer: str | None
) -> Inputs:
    models = [name for name in sides if not is_code(name) and not names_a_capture(name)]
    if text is not None and file is not None:
        raise InputError("give --text or --inputs, not both")
    if file is not None:
        return _read(file.expanduser())
    if text is not None:
        if not tokenizer and not models:
            raise InputError("neither side is a MODEL, so --text needs --tokenizer MODEL")
        sources = [resolve(name) for name in ([tokenizer] if tokenizer else models)]
        source = next((source for source in sources if source.tokenizer), sources[0])
        return _ids_of(teacher_forced_batch(source, [text]))
    if any(not is_code(name) and names_a_capture(name) for name in sides):
        return Inputs((), {})
    if not models:
        raise InputError("there is nothing to run them on: give --inputs FILE.npz or --text")
    config = load_config(models[0])
    length = min(_RANDOM_LENGTH, config.max_len)
    return _ids_of(random_batch(config, 2, length, length, padded=False))


def _ids_of(batch: Batch) -> Inputs:
    return Inputs(
        tuple(batch.arguments[side] for side in ("src", "tgt") if side in batch.arguments), {}
    )


def _restored(array: HostArray) -> HostArray:
    """NumPy's files have no name for bfloat16, and hold it as two raw bytes."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array


def _read(path: Path) -> Inputs:
    """`np.savez` calls the arrays that it got by position arr_0, arr_1 and so on."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    try:
        stored = np.load(path)
        if isinstance(stored, np.ndarray):
            return given_inputs((_restored(stored),), None)
        with stored:
            require_memory(
                sum(item.file_size for item in stored.zip.infolist()), "use smaller inputs"
            )
            arrays = {name: _restored(np.asarray(stored[name])) for name in stored}
    except InputError:
        raise
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} does not hold arrays of numbers, as np.savez writes them"
        ) from error
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    count = next(number for number in range(len(arrays) + 1) if f"arr_{number}" not in arrays)
    given = given_inputs(tuple(arrays.pop(f"arr_{number}") for number in range(count)), arrays)
    return Inputs(given.args, given.kwargs, loose=True)
