"""A run on disk. Whenever the process dies, the newest checkpoint that can be seen is whole.

RUN/metrics.jsonl
RUN/latest                      the path of the newest checkpoint, for `triptych.load`
RUN/checkpoints/step-0000500/   an ordinary checkpoint, plus optimizer.safetensors and training.json
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file, save
from tokenizers import Tokenizer

from triptych.checkpoints.native import config_json, write_checkpoint
from triptych.generation.settings import GenerationSettings
from triptych.output.terminal import to_json
from triptych.system.atomic import remove_scratch, replace_file, writing_files
from triptych.system.config_files import read_table
from triptych.text.tokenization import JsonTokenizer, reading
from triptych.training.packing import Position
from triptych.training.recipe import Recipe
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.shapes import weight_shapes
from triptych_specs.training import TrainingState
from triptych_specs.weights import checked_weights

FORMAT_VERSION = 1
_CHECKPOINTS_KEPT = 2  # so that a reader of the last one is not cut off by the next
_MOMENTS = ("first_moments", "second_moments")


@dataclass(frozen=True)
class Snapshot:
    """All that a run needs to go on, except for the text."""

    recipe: Recipe
    files: list[str] | None  # source, target and the validation pair; None for the toy task
    digest: str  # of the training text
    tokenizer: Tokenizer
    state: TrainingState
    position: Position
    seconds: float = 0  # spent in training steps so far
    tokens: int = 0  # trained on so far

    @property
    def config(self) -> TransformerConfig:
        return self.recipe.config(self.tokenizer.get_vocab_size())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics, self._checkpoints = path / "metrics.jsonl", path / "checkpoints"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self._checkpoints.glob("step-*") if path.name[5:].isdecimal()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def check_free(self, overwrite: bool) -> None:
        """Refuse to start a run on top of another, or among files that are not a run's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} exists and is not a folder")
        if self.checkpoints():
            if not overwrite:
                raise InputError(f"{self.path} holds a run: --resume it, or --overwrite it")
            return
        # A run that was killed before its first checkpoint leaves hidden and empty files at most.
        for path in self.path.rglob("*"):
            hidden = any(part.startswith(".") for part in path.relative_to(self.path).parts)
            if not hidden and path.is_file() and path.stat().st_size:
                raise InputError(f"{self.path} holds files and is not a run: choose another folder")

    def read(self) -> Snapshot:
        """The newest checkpoint."""
        if not self.checkpoints():
            raise InputError(f"{self.path} holds no checkpoint to resume: start without --resume")
        path = self.checkpoints()[-1]
        table = read_table(path / "training.json")
        if (version := table.pop("format_version", None)) != FORMAT_VERSION:
            raise InputError(
                f"{path / 'training.json'} has format_version {version!r}, but this Triptych reads "
                f"version {FORMAT_VERSION}"
            )
        with reading(path):
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
            recipe, position = Recipe(**table.pop("recipe")), Position(**table.pop("position"))
            config = recipe.config(tokenizer.get_vocab_size())
            stored = load_file(path / "optimizer.safetensors")
            parts = [load_file(path / "model.safetensors")]
            parts += [
                {n: stored[f"{kind}.{n}"] for n in weight_shapes(config)} for kind in _MOMENTS
            ]
            weights, first, second = (dict(checked_weights(config, part)) for part in parts)
            state = TrainingState(weights, first, second, table.pop("step"))
            return Snapshot(recipe, tokenizer=tokenizer, state=state, position=position, **table)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against other runs. The lock dies with the process."""
        with self._refusing_on_failure():
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is training in {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    def clear(self) -> None:
        """Remove the run, and no other file."""
        with self._refusing_on_failure():
            (self.path / "latest").unlink(missing_ok=True)
            self._metrics.unlink(missing_ok=True)
            for checkpoint in self.checkpoints():
                self._discard(checkpoint)

    def rewind(self, step: int) -> None:
        """Forget what a dead process did after the checkpoint of `step`."""
        with self._refusing_on_failure():
            for leftover in self._checkpoints.glob(".step-*"):
                shutil.rmtree(leftover)
            for folder in (self.path, self._checkpoints, *self.checkpoints()):
                remove_scratch(folder)
            self._point_to(self.checkpoints()[-1])
            self._metrics.touch()
            size = 0
            with reading(self._metrics):
                for line in self._metrics.read_bytes().splitlines(keepends=True):
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                    size += len(line)
            os.truncate(self._metrics, size)

    def log(self, record: Mapping[str, Any]) -> None:
        with self._refusing_on_failure(), self._metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(record) + "\n")

    def save(self, snapshot: Snapshot, generation: GenerationSettings) -> None:
        state = snapshot.state
        moments = {f"{kind}.{n}": x for kind in _MOMENTS for n, x in getattr(state, kind).items()}
        path = self._checkpoint(state.step)
        with writing_files(path, "training.json") as partial:
            tokenizer = JsonTokenizer(snapshot.tokenizer)
            write_checkpoint(partial, snapshot.config, state.weights, tokenizer, generation)
            (partial / "optimizer.safetensors").write_bytes(save(moments))
            (partial / "training.json").write_text(_training_json(snapshot), encoding="utf-8")
        with self._refusing_on_failure():
            self._point_to(path)
            for old in self.checkpoints()[:-_CHECKPOINTS_KEPT]:
                self._discard(old)

    def amend(self, snapshot: Snapshot, generation: GenerationSettings) -> None:
        """Store what was changed on resuming, so that it holds even if no checkpoint follows."""
        path = self._checkpoint(snapshot.state.step)
        if self.checkpoints()[-1:] != [path]:
            raise InputError(f"another process has trained in {self.path} meanwhile: resume again")
        with self._refusing_on_failure():
            replace_file(path / "training.json", (_training_json(snapshot)).encode())
            replace_file(path / "config.json", (config_json(snapshot.config, generation)).encode())

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:07}"

    def _point_to(self, checkpoint: Path) -> None:
        replace_file(
            self.path / "latest", (checkpoint.relative_to(self.path).as_posix() + "\n").encode()
        )

    def _discard(self, checkpoint: Path) -> None:
        """Hide it first, so that half of one is never taken for a checkpoint."""
        hidden = checkpoint.with_name(f".{checkpoint.name}.discarded")
        shutil.rmtree(hidden, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(hidden))

    @contextmanager
    def _refusing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror or error}") from None


def _training_json(snapshot: Snapshot) -> str:
    table = {
        "format_version": FORMAT_VERSION,
        "step": snapshot.state.step,
        "position": asdict(snapshot.position),
        **{key: getattr(snapshot, key) for key in ("seconds", "tokens", "files", "digest")},
        "recipe": snapshot.recipe.model_dump(),
    }
    return to_json(table, 2) + "\n"
