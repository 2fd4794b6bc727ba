"""What our config and weights leave out of a published checkpoint, kept for the way back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from triptych.models.checkpoints.files import Files
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored

RECORD, CARRIED = ORIGIN_FILES = ("origin.json", "carried.safetensors")


@dataclass(frozen=True)
class Origin:
    """It is all in memory, and so outlasts the files that it was read from."""

    table: dict[str, Any]  # config.json
    dtypes: dict[str, str]  # of each stored tensor but the buffers, by its stored name
    copies: dict[str, str]  # a head's tensors that are the token table again, and its stored name
    carried: "dict[str, Stored]"  # the tensors that our weights cannot give back

    @classmethod
    def read(cls, files: Files) -> Self | None:
        """From a checkpoint in our own format."""
        from triptych.models.checkpoints.tensors import FLOATS, SafetensorsFile

        record = files.json(RECORD)
        if record is None:
            return None
        try:
            table, dtypes, copies = (dict(record[key]) for key in ("config", "dtypes", "copies"))
            names = list(record["carried"])
            is_whole = {*names, *copies, *copies.values()} <= dtypes.keys()
            is_whole &= set(dtypes.values()) <= set(FLOATS.values())
        except (KeyError, TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise InputError(f"{RECORD} of {files.name} is damaged")
        if not names:
            return cls(table, dtypes, copies, {})
        tensors = SafetensorsFile(files.require(CARRIED))
        if lost := [name for name in names if name not in tensors.shapes]:
            raise InputError(f"{CARRIED} of {files.name} lacks {lost[0]}")
        return cls(table, dtypes, copies, {name: tensors.read(name) for name in names})

    def save(self, folder: Path) -> None:
        from triptych.models.checkpoints.tensors import write_tensors

        record = {"config": self.table, "dtypes": self.dtypes, "copies": self.copies}
        text = json.dumps(record | {"carried": list(self.carried)}, indent=2)
        (folder / RECORD).write_text(text + "\n", encoding="utf-8")
        if self.carried:
            write_tensors(folder / CARRIED, self.carried)
