"""The inputs that `triptych diff` reads: a text, or a file of arrays."""

from pathlib import Path

import numpy as np

from triptych.models.checkpoints.tokenizer import find_tokenizer
from triptych.models.sources import Source
from triptych.models.text_batches import teacher_forced_batch
from triptych.verify.diff.array_files import read_arrays
from triptych.verify.diff.sides import source_or_files, stored_at
from triptych.verify.recording.runs import Inputs
from triptych_specs.errors import InputError


def is_code(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


def command_inputs(
    sides: list[str], text: str | None, file: Path | None, tokenizer: str | None
) -> Inputs:
    if text is not None and file is not None:
        raise InputError("give --text or --inputs, not both")
    if file is not None:
        # `np.savez` calls the arrays that it got by position arr_0, arr_1 and so on.
        arrays = read_arrays(file.expanduser())
        count = next(number for number in range(len(arrays) + 1) if f"arr_{number}" not in arrays)
        return Inputs(tuple(arrays.pop(f"arr_{n}") for n in range(count)), arrays, loose=True)
    if text is None:
        return Inputs((), {})
    models = [name for name in sides if not is_code(name) and not stored_at(name)]
    for name in [tokenizer] if tokenizer else models:
        source, _ = source_or_files(name)
        if not isinstance(source, Source):
            if found := find_tokenizer(source, source.json("config.json") or {}):
                return Inputs((np.array([found.encode(text).ids]),), {})
        elif source.tokenizer:
            batch = teacher_forced_batch(source, [text]).arguments
            return Inputs(tuple(batch[side] for side in ("src", "tgt") if side in batch), {})
    raise InputError("neither side is a MODEL with a tokenizer, so --text needs --tokenizer MODEL")
