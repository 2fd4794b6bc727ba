"""What `save` and `export` write, gathered from whatever the caller has."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeGuard

import tokenizers

from triptych.models.checkpoints.files import Folder
from triptych.models.checkpoints.origin import Origin
from triptych.models.checkpoints.tokenizer import find_tokenizer
from triptych.models.generation.settings import GenerationSettings
from triptych.models.load import LoadedModel
from triptych.models.running.interface import Model
from triptych.models.sources import Source, resolve
from triptych.models.text.tokenization import JsonTokenizer, Tokenizer
from triptych.models.text.tokenizer_files import SETTINGS_FILES, VOCABULARY_FILES
from triptych.system.config_files import reading
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.weights import Weight


@dataclass(frozen=True)
class Parts:
    config: TransformerConfig
    weights: Callable[[], Mapping[str, Weight]]
    tokenizer: Tokenizer | None = None
    settings: GenerationSettings | None = None
    origin: Origin | None = None

    @classmethod
    def of_model(cls, model: LoadedModel | Model, refusal: str) -> Self:
        """Of what `load` returned, or of any implementation's `Transformer`."""
        if isinstance(model, LoadedModel):
            origin = model._origin() if model._origin else None
            return cls(model.config, model._weights, model.tokenizer, model.settings, origin)
        if not hasattr(model, "to_weights"):
            raise InputError(f"{refusal}, not {type(model).__name__}")
        return cls(model.config, model.to_weights)

    @classmethod
    def of_source(cls, source: Source) -> Self:
        def weights() -> Mapping[str, Weight]:
            return source.weights(source.dtype)

        return cls(source.config, weights, source.tokenizer, source.settings(), source.origin())

    def with_tokenizer(self, given: object) -> Self:
        """A whole model that is given lends its generation settings too, if this one has none."""
        if given is None:
            return self
        tokenizer, settings = _tokenizer_and_settings(given)
        if tokenizer is None:
            raise InputError(
                f"there is no tokenizer in {given if _is_name(given) else 'that model'}"
            )
        rows = max(map(self.config.vocab_size, self.config.stacks))
        if tokenizer.size > rows:
            raise InputError(
                f"the tokenizer has {tokenizer.size:,} tokens, but the model's vocabulary {rows:,}"
            )
        has_own = self.settings not in (None, GenerationSettings())
        return replace(self, tokenizer=tokenizer, settings=self.settings if has_own else settings)


def _tokenizer_and_settings(given: object) -> tuple[Tokenizer | None, GenerationSettings | None]:
    if isinstance(given, Tokenizer):
        return given, None
    if isinstance(given, LoadedModel):
        return given.tokenizer, given.settings
    if isinstance(given, tokenizers.Tokenizer):  # copied, because ours switches its padding off
        return JsonTokenizer(tokenizers.Tokenizer.from_str(given.to_str())), None
    if hasattr(given, "convert_ids_to_tokens") and hasattr(
        given, "save_pretrained"
    ):  # transformers'
        with tempfile.TemporaryDirectory() as folder:
            given.save_pretrained(folder)
            return find_tokenizer(Folder(Path(folder)), {}), None
    if not _is_name(given):
        raise InputError(
            f"tokenizer must be a tokenizer, a model or a path, not {type(given).__name__}"
        )
    path = Path(given).expanduser()
    if path.is_file():
        if path.name in (*SETTINGS_FILES, *VOCABULARY_FILES):
            raise InputError(f"{path} is only a part of a tokenizer: name its folder")
        with reading(path):
            return JsonTokenizer(tokenizers.Tokenizer.from_file(str(path))), None
    if path.is_dir() and not (files := Folder(path)).find("config.json"):
        is_bare = not files.find("tokenizer_config.json")
        return find_tokenizer(files, {"format_version": 1} if is_bare else {}), None
    source = resolve(given, need_weights=False)
    return source.tokenizer, source.settings()


def _is_name(given: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(given, str | os.PathLike)
