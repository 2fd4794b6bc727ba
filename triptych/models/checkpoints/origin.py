"""What our config and weights leave out of a published checkpoint, kept for the way back."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from triptych.models.checkpoints.files import Files, is_inside
from triptych.system.config_files import Table, reading, write_json
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored

RECORD, CARRIED = ORIGIN_FILES = ("origin.json", "carried.safetensors")

_PROCESSORS = ("processor", "preprocessor", "video_preprocessor")  # of images and sound


@dataclass(frozen=True)
class Origin:
    """It is all in memory, and so outlasts the files that it was read from."""

    table: Table = field(default_factory=dict)  # config.json
    dtypes: dict[str, str] = field(default_factory=dict)  # of each stored tensor but the buffers
    copies: dict[str, str] = field(default_factory=dict)  # heads that are the token table again
    carried: "dict[str, Stored]" = field(default_factory=dict)  # what our weights cannot give back
    companions: dict[str, bytes] = field(default_factory=dict)  # files that other libraries read

    @classmethod
    def read(cls, files: Files) -> Self | None:
        """From a checkpoint in our own format."""
        from triptych.models.checkpoints.tensors import FLOATS, SafetensorsFile

        record = files.json(RECORD)
        if record is None:
            return None
        with reading(f"{RECORD} of {files.name}"):
            table, dtypes, copies = (dict(record[key]) for key in ("config", "dtypes", "copies"))
            names = list(record["carried"])
            companions = {name: b64decode(x) for name, x in record.get("companions", {}).items()}
            is_whole = {*names, *copies, *copies.values()} <= dtypes.keys()
            is_whole &= set(dtypes.values()) <= set(FLOATS.values())
        if not is_whole or not all(map(is_inside, companions)):
            raise InputError(f"{RECORD} of {files.name} is damaged")
        if not names:
            return cls(table, dtypes, copies, {}, companions)
        tensors = SafetensorsFile(files.require(CARRIED))
        if lost := [name for name in names if name not in tensors.shapes]:
            raise InputError(f"{CARRIED} of {files.name} lacks {lost[0]}")
        return cls(table, dtypes, copies, {name: tensors.read(name) for name in names}, companions)

    def save(self, folder: Path) -> None:
        from triptych.models.checkpoints.tensors import write_tensors

        record = {
            "config": self.table,
            "dtypes": self.dtypes,
            "copies": self.copies,
            "carried": list(self.carried),
            "companions": {name: b64encode(x).decode() for name, x in self.companions.items()},
        }
        write_json(folder / RECORD, record)
        if self.carried:
            write_tensors(folder / CARRIED, self.carried)


def companion_files(files: Files, table: Table) -> dict[str, bytes]:
    """How sentence-transformers pools the states, and how a multimodal model takes its images."""
    names = []
    if "text_config" in table:
        names += [f"{kind}_config.json" for kind in _PROCESSORS] + ["chat_template.json"]
    if listing := files.find("modules.json"):
        names += ["modules.json", "config_sentence_transformers.json"]
        with reading(listing):
            folders = [Path(module["path"]) for module in json.loads(listing.read_bytes())]
        for folder in (x.as_posix() for x in folders if x.parts and is_inside(str(x))):
            names += [f"{folder}/config.json", *files.names_in(folder)]
    return files.contents(*names)
