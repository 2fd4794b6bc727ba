"""`save`: a model in our own format, at the cost of nothing else in its folder."""

import os
from collections.abc import Callable, Set
from pathlib import Path

from triptych.models.checkpoints.native import FILE_NAMES, write_checkpoint
from triptych.models.checkpoints.origin import ORIGIN_FILES
from triptych.models.contents import Parts
from triptych.models.generation.settings import GenerationSettings
from triptych.models.load import LoadedModel
from triptych.models.running.interface import Model
from triptych.models.sources import resolve
from triptych.models.text.tokenizer_files import TOKENIZER_FILES
from triptych.system.atomic import current_file, files_in, writing_files
from triptych.system.config_files import read_table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few
from triptych_specs.shapes import weight_shapes

_FOLDER_SETTINGS = ("desktop.ini", "Thumbs.db")  # Windows's own, like the hidden .DS_Store


def save(
    model: LoadedModel | Model,
    folder: str | os.PathLike[str],
    *,
    tokenizer: object = None,
    overwrite: bool = False,
) -> None:
    """Write any implementation's `Transformer`, or what `load` returned, in our own format.

    `tokenizer` takes the place of the model's own. It is a loaded model's, one of transformers or
    of tokenizers, a path, or a model that has one. `overwrite` replaces a checkpoint that Triptych
    wrote, and nothing else. Without any tokenizer, the folder keeps its own, and its generation
    settings.
    """
    folder = Path(folder).expanduser()
    parts = Parts.of_model(model, "save takes a Transformer or a loaded model")
    parts = parts.with_tokenizer(tokenizer)
    tokenizer, settings, origin = parts.tokenizer, parts.settings, parts.origin

    present = replaceable_files(folder, overwrite, "save", FILE_NAMES, _was_saved)
    obsolete = present
    if present and tokenizer is None:
        before = resolve(current_file(folder, "config.json")).config
        is_alike = origin is None and weight_shapes(before) == weight_shapes(model.config)
        obsolete = set() if is_alike else present.intersection(ORIGIN_FILES)
        has_tokenizer = bool(present.intersection(TOKENIZER_FILES))
        settings = _kept_settings(folder, before, model.config, has_tokenizer, settings)
    with writing_files(folder, "config.json", obsolete) as new:
        write_checkpoint(new, model.config, parts.weights(), tokenizer, settings, origin)


def replaceable_files(
    folder: Path, overwrite: bool, writer: str, own: Set[str], is_own: Callable[[Path], bool]
) -> set[str]:
    """The files of the checkpoint that is there. Hidden files stay, and are in nobody's way."""
    names = {path.name for path in folder.glob("[!.]*")}.difference(_FOLDER_SETTINGS)
    if names <= {name.partition("/")[0] for name in own}:  # or it could be a whole disk
        names = set(files_in(folder)).difference(_FOLDER_SETTINGS)
    if not names:
        return names
    if others := sorted(names - own):
        raise InputError(
            f"{folder} is not empty: it holds {first_few(others)}, which `{writer}` did not write. "
            "Choose another folder"
        )
    if "config.json" not in names or not is_own(folder):
        raise InputError(
            f"{folder} is not empty, and Triptych did not write its {first_few(sorted(names))}: "
            "choose another folder"
        )
    if not overwrite:
        raise InputError(
            f"{folder} exists and is not empty: choose another folder, or overwrite it"
        )
    return names


def _was_saved(folder: Path) -> bool:
    return "format_version" in read_table(current_file(folder, "config.json"))


def _kept_settings(
    folder: Path,
    before: TransformerConfig,
    config: TransformerConfig,
    has_tokenizer: bool,
    own: GenerationSettings | None,
) -> GenerationSettings | None:
    """The tokenizer and the settings both speak in token ids, so they need the same vocabulary."""
    sizes = [{stack: x.vocab_size(stack) for stack in x.stacks} for x in (before, config)]
    if sizes[0] == sizes[1]:
        stored = read_table(current_file(folder, "config.json")).get("generation")
        has_own = own not in (None, GenerationSettings())
        return own if has_own or stored is None else GenerationSettings(**stored)
    if has_tokenizer:
        raise InputError(
            f"{folder} holds the tokenizer of a model with another vocabulary, which overwriting "
            "would lose: choose another folder"
        )
    return own
