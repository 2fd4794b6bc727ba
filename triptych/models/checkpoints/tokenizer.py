"""Finding a checkpoint's tokenizer."""

import json
from collections.abc import Mapping
from typing import Any

from triptych.models.checkpoints.files import Files
from triptych.models.text.tokenization import Tokenizer, reading
from triptych.models.text.tokenizer_files import (
    SETTINGS_FILES,
    VOCABULARY_FILES,
    PublishedTokenizer,
    SavedTokenizer,
)
from triptych_specs.errors import InputError


def find_tokenizer(files: Files, table: Mapping[str, Any]) -> Tokenizer | None:
    """The tokenizer that lies beside a config.json. Its files are read, but not yet parsed."""
    contents = _contents(files, "tokenizer.json")
    for name in VOCABULARY_FILES:
        try:
            contents |= _contents(files, name)
        except InputError:
            # Beside a tokenizer.json few classes read these, and those fail loudly without them.
            if "tokenizer.json" not in contents:
                raise
    if not contents:
        return None
    contents |= _contents(files, *SETTINGS_FILES)

    if "format_version" not in table:
        hints = hints_in(table) | {"name_or_path": files.name}
        return PublishedTokenizer(files.name, contents, hints)
    if "tokenizer.json" in contents:
        return SavedTokenizer(files.name, contents, {})
    # Only a Marian tokenizer was ever saved without its settings.
    marian = {"tokenizer_class": "MarianTokenizer"}
    settings = json.dumps(marian | {"separate_vocabs": "target_vocab.json" in contents})
    contents.setdefault("tokenizer_config.json", settings.encode())
    return PublishedTokenizer(files.name, contents, {})


def hints_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of config.json that AutoTokenizer chooses a class by."""
    return {key: table[key] for key in ("model_type", "tokenizer_class") if table.get(key)}


def _contents(files: Files, *names: str) -> dict[str, bytes]:
    contents = {}
    for name in names:
        if path := files.find(name):
            with reading(path):
                contents[name] = path.read_bytes()
    return contents
