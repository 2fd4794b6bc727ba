"""Our own format: config.json, model.safetensors and the tokenizer. See docs/checkpoints.md."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.models.checkpoints.family import Family
from triptych.models.checkpoints.files import Files
from triptych.models.checkpoints.origin import ORIGIN_FILES, Origin
from triptych.models.text.tokenizer_files import TOKENIZER_FILES
from triptych.system.config_files import Table, make_config
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from triptych.models.generation.settings import GenerationSettings
    from triptych.models.text.tokenization import Tokenizer
    from triptych_specs.weights import Weight

FORMAT_VERSION = 1
FILE_NAMES = {"config.json", "model.safetensors", *TOKENIZER_FILES, *ORIGIN_FILES}


class Native(Family):
    input_first = ""  # all

    def read_config(self, table: Table) -> TransformerConfig:
        fields = dict(table)
        version = fields.pop("format_version")
        if type(version) is not int or version != FORMAT_VERSION:
            raise InputError(
                f"format_version is {version!r}, but this Triptych reads version {FORMAT_VERSION}"
            )
        fields.pop("generation", None)
        return make_config(fields)

    def stored_names(self, name: str) -> tuple[str, ...]:
        return (name,)

    def kind_of(self, stored_name: str) -> str:
        return "layer"

    def generation_settings(self, files: Files) -> "GenerationSettings":
        from triptych.models.generation.settings import GenerationSettings

        settings = self.table.get("generation", {})
        if not isinstance(settings, dict):
            raise InputError(f"config.json: generation must hold keys and values, not {settings!r}")
        return GenerationSettings(**settings)


def config_json(config: TransformerConfig, generation: "GenerationSettings | None") -> str:
    table = {"format_version": FORMAT_VERSION, **config.model_dump()}
    if generation is not None:
        table["generation"] = generation.model_dump(exclude_defaults=True)
    return json.dumps(table, indent=2) + "\n"


def write_checkpoint(
    folder: Path,
    config: TransformerConfig,
    weights: "Mapping[str, Weight]",
    tokenizer: "Tokenizer | None" = None,
    generation: "GenerationSettings | None" = None,
    origin: Origin | None = None,
) -> None:
    """Fill an existing folder. `triptych.system.atomic.writing_files` makes that atomic."""
    from triptych.models.checkpoints.tensors import write_tensors
    from triptych_specs.weights import checked_weights

    (folder / "config.json").write_text(config_json(config, generation), encoding="utf-8")
    write_tensors(folder / "model.safetensors", dict(checked_weights(config, weights)))
    if tokenizer is not None:
        tokenizer.save(folder)
    if origin is not None:
        origin.save(folder)
