"""Where a run begins: at fresh weights, at a pretrained model, or at its own last checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from triptych.models.costs.needs import bytes_to_train_and_save
from triptych.models.sources import ModelName, load_config, resolve
from triptych.models.text.tokenization import JsonTokenizer, Tokenizer
from triptych.system.memory import require_memory
from triptych.system.terminal import Progress
from triptych.training.initial import initial_weights
from triptych.training.language import RunningText
from triptych.training.packing import Position
from triptych.training.recipe import Recipe, check_resumable, make_recipe
from triptych.training.snapshots import Pretrained, Snapshot
from triptych.training.state import TrainingState
from triptych.training.subwords import SMALLEST_VOCABULARY
from triptych.training.task import Text
from triptych.training.translation import Pairs
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """The arguments of `train` that say what is trained, and on what."""

    corpus: File | None
    pairs: Mapping[str, File | None]  # the four files of a translation, by their flags
    recipe: File | None
    model: ModelName | None
    start_from: File | None
    overrides: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name, given in {"corpus": self.corpus, "start_from": self.start_from}.items():
            if not isinstance(given, str | os.PathLike | None):
                raise InputError(f"{name} must be one name or path, not a {type(given).__name__}")
        if self.corpus is not None and self.has_pairs:
            raise InputError("--corpus trains a language model and --src a translator: choose one")
        if self.model is not None and self.start_from is not None:
            raise InputError("MODEL gives an architecture, and so does --from: choose one")

    @property
    def has_pairs(self) -> bool:
        return any(file is not None for file in self.pairs.values())

    @property
    def default_recipe(self) -> str:
        if self.start_from is not None:
            return "finetune"
        return "language" if self.corpus is not None else "multi30k" if self.has_pairs else "toy"

    def files(self, config: TransformerConfig, before: list[str] | None = None) -> list[str] | None:
        """The files, if they suit the model. No file is asked for that could not help."""
        if not config.has_decoder:
            raise InputError(
                "this model is an encoder alone: translation needs both an encoder and a decoder, "
                "and a language model a decoder"
            )
        if not config.predicts_tokens:
            raise InputError(
                f"this model has task_head = {config.task_head!r}, and only one that predicts "
                "tokens can be trained"
            )
        if self.corpus is not None and config.has_encoder:
            advice = "choose another" if self.start_from else "set num_encoder_layers to 0"
            raise InputError(
                "this model has an encoder, and --corpus trains a decoder alone: "
                f"{advice}, or train it on pairs with --src and --tgt"
            )
        if self.corpus is None and not config.has_encoder and (self.has_pairs or not before):
            raise InputError(
                "this model is a decoder alone, and translation needs both an encoder and a "
                "decoder: train it on one text file, with --corpus"
            )
        if self.corpus is not None:
            return [_absolute(self.corpus)]
        if not self.has_pairs and (before or self.start_from is None):
            return before  # None is the toy task, which nobody means to fine-tune on
        if missing := ", ".join(flag for flag, file in self.pairs.items() if file is None):
            too = " too" if self.has_pairs else ""
            raise InputError(f"training on files needs all four of them: give {missing}{too}")
        return [_absolute(file) for file in self.pairs.values() if file is not None]


def started(request: Request, progress: Progress) -> tuple[Snapshot, Text]:
    """Step 0 of a new run. The model is judged first, by its config alone."""
    name, base = request.start_from, request.recipe or request.default_recipe
    model = _architecture(request.model) if name is None else _config_of_checkpoint(name)
    recipe = make_recipe(base, model, request.overrides, pretrained=name is not None)
    config = recipe.config(SMALLEST_VOCABULARY)
    files = request.files(config)
    require_training_memory(config, recipe.dtype)
    text = _read(files, recipe)

    tokenizer: Tokenizer
    if name is None:
        progress("learning subwords")
        subwords, pretrained = text.learn_subwords(recipe), None
        tokenizer, config = JsonTokenizer(subwords), recipe.config(subwords.get_vocab_size())
        require_training_memory(config, recipe.dtype)
        weights = initial_weights(config, recipe.seed, recipe.dtype, recipe.init_scale)
    else:
        progress(f"loading {name}")
        source = resolve(name)
        recipe = make_recipe(base, source.config, request.overrides, pretrained=True)
        config = recipe.config()  # the stored tensors may show more than config.json did
        pretrained = Pretrained.of(source, os.fspath(name))
        tokenizer = pretrained.tokenizer
        weights = dict(replace(source, config=config).weights(recipe.dtype))
    state = TrainingState.start(weights)
    first = Snapshot(recipe, config, files, text.digest, tokenizer, state, Position(), pretrained)
    return first, text


def resumed(request: Request, last: Snapshot) -> tuple[Snapshot, Text]:
    """The last checkpoint. What is not given again is as it was."""
    began = last.pretrained.name if last.pretrained else None
    if request.start_from is not None and os.fspath(request.start_from) != began:
        raise InputError(
            f"the run was started from {began or 'fresh weights'}, not {request.start_from}: "
            "leave out --from to resume it"
        )
    model = last.config if began and request.model is None else request.model
    recipe = make_recipe(request.recipe or last.recipe, model, request.overrides, bool(began))
    check_resumable(last.recipe, recipe)
    if recipe.steps < last.state.step:
        raise InputError(f"steps is {recipe.steps}, but the run is at step {last.state.step}")
    files = request.files(last.config, last.files)
    text = _read(files, recipe)
    if text.digest != last.digest:
        raise InputError(f"what is in {text.name} is not the text that the run was started on")
    return replace(last, recipe=recipe, files=files), text


def require_training_memory(
    config: TransformerConfig, dtype: str, rows: int = 0, src_len: int = 0, tgt_len: int = 0
) -> None:
    advice = "use a smaller model" + (", lower batch_tokens or raise micro_batches" if rows else "")
    require_memory(bytes_to_train_and_save(config, rows, src_len, tgt_len, dtype), advice)


def _read(files: list[str] | None, recipe: Recipe) -> Text:
    return RunningText(files[0], recipe) if files and len(files) == 1 else Pairs(files)


def _architecture(model: ModelName | None) -> TransformerConfig | None:
    try:
        return None if model is None else load_config(model)
    except InputError as error:
        # A text lands here from `train notes.txt`, and from `--corpus *.txt`.
        is_file = isinstance(model, str) and os.path.isfile(model)  # noqa: PTH113 (a long name)
        if is_file and not str(model).endswith((".toml", ".json", ".safetensors", ".bin")):
            raise InputError(f"{error}. A text goes after --corpus, as one file") from None
        raise


def _config_of_checkpoint(name: File) -> TransformerConfig:
    source = resolve(name, need_weights=False)
    if source.checkpoint is None:
        raise InputError(
            f"{source.name} has no weights to start from: give it as MODEL, without --from, to "
            "train its architecture"
        )
    return source.config


def _absolute(file: File) -> str:
    return str(Path(file).expanduser().absolute())
