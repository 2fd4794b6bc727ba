"""What MODEL may be: a preset, a config file, a checkpoint folder or a Hugging Face model id."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.system.config_files import Table, make_config, read_table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.presets import PRESETS

if TYPE_CHECKING:
    from triptych.models.checkpoints.checkpoint import Checkpoint
    from triptych.models.checkpoints.family import Family
    from triptych.models.checkpoints.files import Files
    from triptych.models.checkpoints.origin import Origin
    from triptych.models.generation.settings import GenerationSettings
    from triptych.models.text.tokenization import Tokenizer
    from triptych_specs.weights import Weight

ModelName = str | os.PathLike[str] | TransformerConfig

_LOG = logging.getLogger("triptych")


@dataclass(frozen=True)
class Source:
    """A config, and the checkpoint that it came from if there is one."""

    name: str
    config: TransformerConfig
    checkpoint: "Checkpoint | None" = None
    left_out: Sequence[str] = ()  # the parts of a published model that the config lacks

    def weights(self, dtype: str = "float32", seed: int = 0) -> "Mapping[str, Weight]":
        """The checkpoint's weights, each read when it is looked up; without one, random weights."""
        from triptych_specs.weights import check_dtype, init_weights

        if self.checkpoint is None:
            return init_weights(self.config, seed, dtype)
        return self.checkpoint.weights(self.config, check_dtype(dtype))

    @property
    def has_weights(self) -> bool:
        """Whether stored weights are at hand."""
        return self.checkpoint is not None and self.checkpoint.has_weights

    @property
    def dtype(self) -> str:
        """The narrowest that we compute in, and that holds the weights."""
        return "float64" if self.checkpoint and self.checkpoint.is_float64 else "float32"

    @property
    def tokenizer(self) -> "Tokenizer | None":
        return self.checkpoint.tokenizer if self.checkpoint else None

    def settings(self) -> "GenerationSettings":
        from triptych.models.generation.settings import GenerationSettings

        return self.checkpoint.generation_settings if self.checkpoint else GenerationSettings()

    def origin(self) -> "Origin | None":
        """What leads back to the published checkpoint that this is, or that it started from."""
        return self.checkpoint.origin if self.checkpoint else None

    def start_token(self) -> int:
        """The token that an encoder-decoder's target starts with."""
        start = self.checkpoint.start_token() if self.checkpoint else None
        if start is None:
            raise InputError(f"{self.name} has no decoder_start_token_id")
        return start


def load_config(model: ModelName, /, **overrides: object) -> TransformerConfig:
    """The config of a preset, a config file, a checkpoint folder or a Hugging Face model id."""
    return resolve(model, overrides, need_weights=False).config


def locate(model: ModelName, revision: str | None, subfolder: str | None) -> ModelName:
    """One name for a model, its subfolder and its revision: `owner/model/subfolder@revision`."""
    if not revision and not subfolder:
        return model
    if isinstance(model, TransformerConfig):
        raise InputError("a config has no revision or subfolder")
    if os.path.isdir(Path(model).expanduser()):  # noqa: PTH112
        if revision:
            raise InputError(f"{model} is a folder, and only a model on the hub has revisions")
        return Path(model, subfolder or "")
    path, _, named = os.fspath(model).partition("@")
    if named and revision:
        raise InputError(f"{model} names a revision already")
    if subfolder and "/" not in path:
        raise InputError(f"{model!r} is no folder, and a subfolder on the hub needs owner/model")
    path = f"{path}/{subfolder.strip('/')}" if subfolder else path
    return f"{path}@{revision or named}".removesuffix("@")


def resolve(
    model: ModelName, overrides: Mapping[str, object] | None = None, need_weights: bool = True
) -> Source:
    """Find a model. Without `need_weights`, nothing but config.json is downloaded."""
    overrides = overrides or {}
    if isinstance(model, TransformerConfig):
        return Source("model", make_config({**dict(model), **overrides}))
    return source_in(os.fspath(model), find(model), overrides, need_weights)


def find(model: str | os.PathLike[str]) -> "Path | Files":
    """A config file, or the files of a checkpoint."""
    name = os.fspath(model)
    # A preset's name wins over a folder's, unless it was given as a path.
    path = PRESETS[name] if model in PRESETS else Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an over-long name)
        if path.suffix in (".safetensors", ".bin"):
            raise InputError(f"{path} holds weights: name the folder that has it and config.json")
        return path
    if name and os.path.isdir(path):  # noqa: PTH112
        from triptych.models.checkpoints.files import Folder

        return Folder(path)
    if not isinstance(model, str) or not _could_be_hub_id(name):
        raise InputError(f"no such file or folder: {name!r}")
    from triptych.models.checkpoints.hub import HubRepository

    try:
        return HubRepository(name)
    except InputError as error:
        raise InputError(f"{error}{did_you_mean(name, PRESETS)}") from None


def source_in(
    name: str, found: "Path | Files", overrides: Mapping[str, object], need_weights: bool
) -> Source:
    if isinstance(found, Path):
        if not is_checkpoints(table := read_table(found)):
            return Source(name, make_config({**table, **overrides}))
        from triptych.models.checkpoints.families import family_of

        family = family_of(table)
        return Source(name, _overridden(family.config, family, overrides), None, family.left_out)
    from triptych.models.checkpoints.checkpoint import Checkpoint

    checkpoint = Checkpoint(found, need_weights)
    config = _overridden(checkpoint.config, checkpoint.family, overrides)
    if (left_out := checkpoint.family.left_out) and need_weights:
        _LOG.warning("Triptych leaves out the %s of %r.", " and the ".join(left_out), name)
    return Source(name, config, checkpoint, left_out)


def _overridden(
    config: TransformerConfig, family: "Family", overrides: Mapping[str, object]
) -> TransformerConfig:
    if config.num_labels and overrides.get("task_head") in ("none", "states"):
        config = family.headless.replace(tie_embeddings=config.tie_embeddings)
    return make_config({**dict(config), **overrides})


def is_checkpoints(table: Table) -> bool:
    """Whether these are the keys of a checkpoint's config.json, and not our config's fields."""
    return bool(table.keys() & {"model_type", "format_version", "hidden_size"})


def _could_be_hub_id(name: str) -> bool:
    is_path = name.startswith((".", "/", "~")) or name.endswith((".toml", ".json", "/"))
    first, *rest = name.partition("@")[0].split("/")
    is_in_a_folder = len(rest) > 1 and os.path.isdir(first)  # noqa: PTH112
    return bool(first) and not is_path and not is_in_a_folder
