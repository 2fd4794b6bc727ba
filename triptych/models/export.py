"""`export`: a model as a Hugging Face folder."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from triptych.models.checkpoints.choosing import choose_family
from triptych.models.checkpoints.equivalence import converted, differences
from triptych.models.checkpoints.origin import Origin
from triptych.models.checkpoints.published import FILE_NAMES, exported_files, write_published
from triptych.models.contents import Parts
from triptych.models.costs.needs import bytes_to_hold
from triptych.models.generation.settings import GenerationSettings
from triptych.models.load import LoadedModel
from triptych.models.running.interface import Model
from triptych.models.save import replaceable_files
from triptych.models.sources import ModelName, resolve
from triptych.models.text.tokenizer_files import TOKENIZER_FILES
from triptych.system.atomic import files_in, writing_files
from triptych.system.display import Displayable
from triptych.system.memory import require_memory
from triptych.system.terminal import printable
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.weights import checked_weights


@dataclass(frozen=True, repr=False)
class ExportResult(Displayable):
    folder: Path
    model_type: str
    files: list[str]
    notes: list[str]  # whatever is not simply the model's own weights under other names

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"folder": str(self.folder)}

    def __rich__(self) -> RenderableType:
        verdict = f"Exported as {self.model_type} to {self.folder}: {', '.join(self.files)}."
        return Text("\n".join(map(printable, [verdict, *self.notes])))


def export(
    model: ModelName | LoadedModel | Model,
    folder: str | os.PathLike[str],
    *,
    tokenizer: object = None,
    overwrite: bool = False,
    overrides: Mapping[str, object] | None = None,
) -> ExportResult:
    """Write a folder that transformers' `from_pretrained` opens.

    `model` is whatever `load` takes or returns, or any implementation's `Transformer`. `tokenizer`
    is as for `save`. `overwrite` replaces an earlier export, and nothing else.
    """
    folder, notes = Path(folder).expanduser(), []
    before = exported_files(folder)
    present = replaceable_files(
        folder, overwrite, "export", FILE_NAMES | before, lambda _: bool(before)
    )
    is_stored = False
    if isinstance(model, str | os.PathLike | TransformerConfig):
        source = resolve(model, overrides)
        parts, is_stored = Parts.of_source(source), source.has_weights
        notes += [] if is_stored else ["The weights are random: only a config was given."]
    elif overrides:
        raise InputError("overrides are for a model that is named: give them to `load`")
    else:
        parts = Parts.of_model(
            model, "export takes a model's name, a loaded model or a Transformer"
        )
    parts = parts.with_tokenizer(tokenizer)
    if parts.tokenizer is None:
        if present.intersection(TOKENIZER_FILES):
            raise InputError(
                f"{folder} holds a tokenizer, which overwriting would lose: name one to export"
            )
        notes.append("The model has no tokenizer.")

    config, origin = parts.config, parts.origin
    # Stored weights are read a tensor at a time. Any others are all made or copied first.
    require_memory(bytes_to_hold(config, "float32", copies=1 if is_stored else 2))
    choice = choose_family(config, origin.table if origin else None)
    if origin and not choice.is_original:
        origin = Origin(companions=origin.companions)
        notes.append("Its first family cannot express it any more, so no heads are carried along.")
    notes += [
        f"Stored with {key} = {theirs!r} instead of {ours!r}, and weights that make up for it."
        for key, (ours, theirs) in differences(config, choice.config).items()
        if key != "task_head"
    ]
    if config.dropout != choice.family.config.dropout:
        notes.append(f"This family has no dropout where ours has {config.dropout}.")
    weights = converted(checked_weights(config, parts.weights()), config, choice.config)
    settings = parts.settings or GenerationSettings()
    with writing_files(folder, "config.json", present) as new:
        write_published(new, choice, weights, parts.tokenizer, settings, origin)
        files = files_in(new)
    return ExportResult(folder, choice.family.table["model_type"], files, notes)
