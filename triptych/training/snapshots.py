"""One checkpoint of a run: an ordinary one, plus optimizer.safetensors and training.json."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt
from safetensors.numpy import load_file, save
from tokenizers import Tokenizer

from triptych.checkpoints.native import config_json, write_checkpoint
from triptych.generation.settings import GenerationSettings
from triptych.output.terminal import to_json
from triptych.sizing.needs import bytes_to_hold
from triptych.system.atomic import replace_file, writing_files
from triptych.system.config_files import read_table
from triptych.system.memory import require_memory
from triptych.text.tokenization import JsonTokenizer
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


class _TrainingJson(Validated):
    format_version: int
    step: NonNegativeInt
    position: dict[str, Any]
    seconds: NonNegativeFloat
    tokens: NonNegativeInt
    files: Annotated[list[str], Field(min_length=4, max_length=4)] | None
    digest: str
    recipe: dict[str, Any]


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


def write_snapshot(path: Path, snapshot: Snapshot, generation: GenerationSettings) -> None:
    state = snapshot.state
    moments = {f"{kind}.{n}": x for kind in _MOMENTS for n, x in getattr(state, kind).items()}
    with writing_files(path, "training.json") as new:
        tokenizer = JsonTokenizer(snapshot.tokenizer)
        write_checkpoint(new, snapshot.config, state.weights, tokenizer, generation)
        (new / "optimizer.safetensors").write_bytes(save(moments))
        (new / "training.json").write_bytes(_training_json(snapshot))


def rewrite_settings(path: Path, snapshot: Snapshot, generation: GenerationSettings) -> None:
    """Store the recipe anew, and leave the tensors."""
    replace_file(path / "training.json", _training_json(snapshot))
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
        recipe, position = Recipe(**stored.recipe), Position(**stored.position)
        require_at_least(0, **asdict(position))
        recipe.config()
        if stored.step != step_of(path):
            raise ValueError(f"its step is {stored.step}")
    with _using(path / "tokenizer.json") as file:
        tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))

    config = recipe.config(tokenizer.get_vocab_size())
    require_memory(bytes_to_hold(config, recipe.dtype, copies=3))
    with _using(path / "model.safetensors") as file:
        weights = dict(checked_weights(config, load_file(file)))
    with _using(path / "optimizer.safetensors") as file:
        tensors = load_file(file)
        parts = ({n: tensors[f"{kind}.{n}"] for n in weight_shapes(config)} for kind in _MOMENTS)
        first, second = (dict(checked_weights(config, part)) for part in parts)
    state = TrainingState(weights, first, second, stored.step)
    so_far = stored.seconds, stored.tokens
    return Snapshot(recipe, stored.files, stored.digest, tokenizer, state, position, *so_far)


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


def _training_json(snapshot: Snapshot) -> bytes:
    table = {
        "format_version": FORMAT_VERSION,
        "step": snapshot.state.step,
        "position": asdict(snapshot.position),
        **{key: getattr(snapshot, key) for key in ("seconds", "tokens", "files", "digest")},
        "recipe": snapshot.recipe.model_dump(),
    }
    return (to_json(table, 2) + "\n").encode()
