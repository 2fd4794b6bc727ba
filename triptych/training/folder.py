"""A run on disk. Whenever the process dies, the newest checkpoint that can be seen is whole.

Only files that a run provably wrote are removed, and only once their successors are whole.

RUN/metrics.jsonl
RUN/latest                      the path of the newest checkpoint, for `triptych.load`
RUN/checkpoints/step-0000500/   see snapshots.py
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from triptych.models.generation.settings import GenerationSettings
from triptych.system.atomic import remove_scratch, replace_file, scratch_in
from triptych.system.terminal import to_json
from triptych.training import snapshots
from triptych.training.snapshots import Damaged, Snapshot, step_of
from triptych_specs.errors import InputError

_CHECKPOINTS_KEPT = 2  # so that a reader of the last one is not cut off by the next
_LOCK = ".triptych-lock"
_BEGINNINGS = {"metrics.jsonl": b'{"step": 1, "epoch": 1, "loss": ', "latest": b"checkpoints/step-"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics, self._checkpoints = path / "metrics.jsonl", path / "checkpoints"

    def checkpoints(self) -> list[Path]:
        """Those that a run wrote, oldest first."""
        return [path for path in self._named_like_checkpoints() if snapshots.is_ours(path)]

    def check_free(self, overwrite: bool) -> None:
        """Refuse to start a run on top of another, or among files that are not a run's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} exists and is not a folder")
        if self.checkpoints():
            self._refuse_strangers()
            if not overwrite:
                raise InputError(f"{self.path} holds a run: --resume it, or --overwrite it")
            return
        # A run that was killed before its first checkpoint leaves hidden and empty files at most.
        for path in self.path.rglob("*"):
            inside = path.relative_to(self.path)
            hidden = any(part.startswith(".") for part in inside.parts)
            if not hidden and path.is_file() and path.stat().st_size:
                raise InputError(
                    f"{self.path} holds {inside} and is not a run of Triptych's: "
                    "choose another folder"
                )

    def read(self) -> Snapshot:
        """The newest checkpoint."""
        if not (checkpoints := self.checkpoints()):
            raise InputError(f"{self.path} holds no checkpoint to resume: start without --resume")
        self._refuse_strangers()
        *older, newest = checkpoints
        try:
            return snapshots.read_snapshot(newest)
        except Damaged as damage:
            for path in older[-1:]:
                with suppress(Damaged):
                    snapshots.read_snapshot(path)
                    advice = f"{path} is good: move {newest.name} away, and resume again"
                    break
            else:
                advice = "There is no good checkpoint beside it"
            raise InputError(f"{damage}. {advice}") from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against other runs. The lock dies with the process."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / _LOCK)
        with self._refusing_on_failure():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise InputError(f"another process is training in {self.path}") from None
        try:
            yield
        finally:
            # While it is held, so never another's. Windows refuses, and there `release` does it.
            with suppress(OSError):
                (self.path / _LOCK).unlink()
            lock.release()

    def rewind(self, step: int) -> None:
        """Forget what a dead process, or an overwritten run, did after the checkpoint of `step`."""
        with self._refusing_on_failure():
            for folder in (self.path, self._checkpoints, self._checkpoint(step)):
                remove_scratch(folder)
            self._point_to(self._checkpoint(step))
            self._metrics.touch()
            size = 0
            for line, record in self._records():
                if record["step"] > step:
                    break
                size += len(line)
            os.truncate(self._metrics, size)

    def log(self, record: Mapping[str, Any]) -> None:
        with self._refusing_on_failure(), self._metrics.open("ab") as file:
            file.write(f"{to_json(record)}\n".encode())

    def has_validation(self, step: int) -> bool:
        records = (record for _, record in self._records() if record["step"] == step)
        return any("validation_loss" in record for record in records)

    def save(self, snapshot: Snapshot, generation: GenerationSettings) -> None:
        """Add a checkpoint. Then the old ones go, and any later ones of an overwritten run."""
        path = self._checkpoint(snapshot.state.step)
        snapshots.write_snapshot(path, snapshot, generation)
        with self._refusing_on_failure():
            self._point_to(path)
            found = self.checkpoints()
            kept = found[: found.index(path) + 1][-_CHECKPOINTS_KEPT:]
            for old in found:
                if old not in kept:
                    self._discard(old)

    def amend(self, snapshot: Snapshot, generation: GenerationSettings) -> None:
        """Store what was changed on resuming, so that it holds even if no checkpoint follows."""
        path = self._checkpoint(snapshot.state.step)
        if self.checkpoints()[-1:] != [path]:
            raise InputError(f"another process has trained in {self.path} meanwhile: resume again")
        snapshots.rewrite_settings(path, snapshot, generation)

    def _named_like_checkpoints(self) -> list[Path]:
        steps = map(step_of, self._checkpoints.glob("step-*"))
        return [self._checkpoint(step) for step in sorted(x for x in steps if x is not None)]

    def _refuse_strangers(self) -> None:
        """Files that a run would replace, and that may be somebody else's."""
        others = [path for path in self._named_like_checkpoints() if not snapshots.is_ours(path)]
        strangers = [path / name for path in others for name in snapshots.FILES]
        for name, ours in _BEGINNINGS.items():
            if (self.path / name).is_file():
                with (self.path / name).open("rb") as file:
                    if not ours.startswith(file.read(len(ours))):
                        strangers.append(self.path / name)
        for stranger in filter(Path.exists, strangers):
            what = stranger.parent if stranger.parent in others else stranger
            raise InputError(f"{what} is damaged, or Triptych did not write it: move it away")

    def _records(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """The metrics' lines, less the half of one that a killed process may leave."""
        lines = self._metrics.read_bytes().splitlines(keepends=True)
        for number, line in enumerate(lines, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                record = json.loads(line)
                record["step"] = int(record["step"])
            except (ValueError, KeyError, TypeError, RecursionError):
                raise InputError(f"{self._metrics} is damaged: remove line {number}") from None
            yield line, record

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / snapshots.folder_name(step)

    def _point_to(self, checkpoint: Path) -> None:
        replace_file(self.path / "latest", f"checkpoints/{checkpoint.name}\n".encode())

    def _discard(self, checkpoint: Path) -> None:
        ours = snapshots.own_files(checkpoint)
        if checkpoint.is_symlink():  # it was moved elsewhere, to be kept
            checkpoint.unlink()
        elif {path.name for path in checkpoint.iterdir()} <= set(ours):
            # Hidden first, so that half of one is never taken for a checkpoint.
            shutil.rmtree(checkpoint.rename(scratch_in(self._checkpoints)))
        else:  # somebody's notes stay where they were put
            for name in ours:
                (checkpoint / name).unlink(missing_ok=True)

    @contextmanager
    def _refusing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror or error}") from None
