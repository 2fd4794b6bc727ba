"""One checkpoint of a run: an ordinary one, plus optimizer.safetensors and training.json."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import tokenizers
from pydantic import NonNegativeFloat, NonNegativeInt
from safetensors.numpy import load_file

from triptych.models.checkpoints.native import FILE_NAMES, config_json, write_checkpoint
from triptych.models.checkpoints.origin import Origin
from triptych.models.checkpoints.tensors import write_tensors
from triptych.models.costs.needs import bytes_to_hold
from triptych.models.generation.settings import GenerationSettings
from triptych.models.sources import Source, resolve
from triptych.models.text.tokenization import JsonTokenizer, Tokenizer
from triptych.system.atomic import replace_file, writing_files
from triptych.system.config_files import read_table
from triptych.system.memory import require_memory
from triptych.system.terminal import to_json
from triptych.training.packing import Position
from triptych.training.recipe import Recipe
from triptych.training.state import TrainingState
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, require_at_least
from triptych_specs.shapes import weight_shapes
from triptych_specs.validated import Validated
from triptych_specs.weights import checked_weights

FORMAT_VERSION = 1
# The last one shows that the others are ours, so it is the last to be removed.
FILES = (
    "model.safetensors",
    "optimizer.safetensors",
    "tokenizer.json",
    "config.json",
    "training.json",
)
_MOMENTS = ("first_moments", "second_moments")


class Damaged(InputError):
    """A file of a checkpoint cannot be used."""


@dataclass(frozen=True)
class Pretrained:
    """What a run keeps of the checkpoint that it started from. It is all in memory."""

    name: str
    tokenizer: Tokenizer
    generation: GenerationSettings
    origin: Origin | None

    @classmethod
    def of(cls, source: Source, name: str) -> Self:
        if source.tokenizer is None:
            raise InputError(f"{source.name} has no tokenizer, so it cannot read text")
        source.tokenizer.encode("a")  # its files are parsed on first use
        return cls(name, source.tokenizer, source.settings(), source.origin())


@dataclass(frozen=True)
class Snapshot:
    """All that a run needs to go on, except for the text."""

    recipe: Recipe
    config: TransformerConfig
    files: list[str] | None  # a corpus; or source, target and the validation pair; or the toy task
    digest: str  # of the training text
    tokenizer: Tokenizer
    state: TrainingState
    position: Position
    pretrained: Pretrained | None = None
    seconds: float = 0  # spent in training steps so far
    tokens: int = 0  # trained on so far


class _TrainingJson(Validated):
    format_version: int
    step: NonNegativeInt
    position: dict[str, Any]
    seconds: NonNegativeFloat
    tokens: NonNegativeInt
    files: list[str] | None
    digest: str
    recipe: dict[str, Any]
    started_from: str | None = None
    contents: list[str] | None = None  # of the checkpoint's folder


def folder_name(step: int) -> str:
    return f"step-{step:07}"


def step_of(path: Path) -> int | None:
    """The step whose checkpoint would have this very name."""
    digits = path.name.removeprefix("step-")
    return int(digits) if digits.isdecimal() and folder_name(int(digits)) == path.name else None


def is_ours(path: Path) -> bool:
    """Whether a run wrote it. There are two proofs, so that one damaged file hides nothing."""
    with suppress(InputError):
        if {"format_version", "digest", "recipe"} <= read_table(path / "training.json").keys():
            return True
    with suppress(InputError):
        is_native = "format_version" in read_table(path / "config.json")
        return is_native and (path / "optimizer.safetensors").exists()
    return False


def own_files(path: Path) -> list[str]:
    """The names of what a run wrote here. A pretrained model's tokenizer and heads add some."""
    more: set[str] = set()
    with suppress(InputError, TypeError):
        more = FILE_NAMES & {*read_table(path / "training.json").get("contents", ())}
    return [*sorted(more - {*FILES}), *FILES]


def write_snapshot(path: Path, snapshot: Snapshot, generation: GenerationSettings) -> None:
    state = snapshot.state
    moments = {f"{kind}.{n}": x for kind in _MOMENTS for n, x in getattr(state, kind).items()}
    origin = snapshot.pretrained.origin if snapshot.pretrained else None
    with writing_files(path, "training.json", obsolete=own_files(path)) as new:
        write_checkpoint(
            new, snapshot.config, state.weights, snapshot.tokenizer, generation, origin
        )
        write_tensors(new / "optimizer.safetensors", moments)
        contents = [file.name for file in new.iterdir()]
        (new / "training.json").write_bytes(_training_json(snapshot, contents))


def rewrite_settings(path: Path, snapshot: Snapshot, generation: GenerationSettings) -> None:
    """Store the recipe anew, and leave the tensors."""
    replace_file(path / "training.json", _training_json(snapshot, own_files(path)))
    replace_file(path / "config.json", config_json(snapshot.config, generation).encode())


def read_snapshot(path: Path) -> Snapshot:
    with _using(path / "training.json") as file:
        table = read_table(file)
        version = table["format_version"]
    if type(version) is int and version != FORMAT_VERSION:
        raise InputError(
            f"{file} has format_version {version}, but this Triptych reads version {FORMAT_VERSION}"
        )
    with _using(file):
        stored = _TrainingJson(**table)
        # A run that names no balancing weight was trained without one.
        recipe = Recipe(balancing_weight=0.0).replace(**stored.recipe)
        position = Position(**stored.position)
        require_at_least(0, **asdict(position))
        config = recipe.config()
        if stored.files is not None and len(stored.files) != (4 if config.has_encoder else 1):
            raise ValueError(f"its files are {stored.files}")
        if stored.step != step_of(path):
            raise ValueError(f"its step is {stored.step}")
    tokenizer: Tokenizer
    if stored.started_from is None:
        with _using(path / "tokenizer.json") as file:
            subwords = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        tokenizer, pretrained = JsonTokenizer(subwords), None
        config = recipe.config(subwords.get_vocab_size())
    else:
        try:
            pretrained = Pretrained.of(resolve(path), stored.started_from)
        except InputError as error:
            raise Damaged(str(error)) from None
        tokenizer = pretrained.tokenizer

    require_memory(bytes_to_hold(config, recipe.dtype, copies=3))
    with _using(path / "model.safetensors") as file:
        weights = dict(checked_weights(config, load_file(file)))
    with _using(path / "optimizer.safetensors") as file:
        tensors = load_file(file)
        parts = ({n: tensors[f"{kind}.{n}"] for n in weight_shapes(config)} for kind in _MOMENTS)
        first, second = (dict(checked_weights(config, part)) for part in parts)
    state = TrainingState(weights, first, second, stored.step)
    text, so_far = (stored.files, stored.digest), (stored.seconds, stored.tokens)
    return Snapshot(recipe, config, *text, tokenizer, state, position, pretrained, *so_far)


@contextmanager
def _using(file: Path) -> Iterator[Path]:
    """Name the file in whatever goes wrong. The libraries do not, and raise plain exceptions."""
    try:
        file.open("rb").close()  # safetensors calls every file that it cannot open missing
        yield file
    except OSError as error:
        raise Damaged(f"cannot read {file}: {error.strerror or error}") from None
    except MemoryError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = cause.removeprefix(f"cannot read {file}: ")
        raise Damaged(f"{file} is cut off or damaged: {cause}") from None


def _training_json(snapshot: Snapshot, contents: list[str]) -> bytes:
    table = {
        "format_version": FORMAT_VERSION,
        "step": snapshot.state.step,
        "position": asdict(snapshot.position),
        **{key: getattr(snapshot, key) for key in ("seconds", "tokens", "files", "digest")},
        "recipe": snapshot.recipe.model_dump(),
    }
    if snapshot.pretrained:
        names = sorted({*contents, "training.json"})
        table |= {"started_from": snapshot.pretrained.name, "contents": names}
    return (to_json(table, 2) + "\n").encode()
