"""Finding a checkpoint's tokenizer."""

import json

from triptych.models.checkpoints.files import Files
from triptych.models.text.tokenization import Tokenizer
from triptych.models.text.tokenizer_files import (
    NAMED_TEMPLATES,
    SETTINGS_FILES,
    VOCABULARY_FILES,
    PublishedTokenizer,
    SavedTokenizer,
)
from triptych.system.config_files import Table


def find_tokenizer(files: Files, table: Table) -> Tokenizer | None:
    """The tokenizer that lies beside a config.json. Its files are read, but not yet parsed."""
    # The settings are fetched first, so that a vocabulary in the hub's cache is never without them.
    settings = files.contents(*SETTINGS_FILES, *files.names_in(NAMED_TEMPLATES))
    vocabulary = files.contents(*VOCABULARY_FILES, "tokenizer.json")
    if not vocabulary:
        return None
    contents = settings | vocabulary

    if "format_version" not in table:
        hints = hints_in(table) | {"name_or_path": files.name}
        return PublishedTokenizer(files.name, contents, hints)
    if "tokenizer.json" in contents:
        return SavedTokenizer(files.name, contents, {})
    # Only a Marian tokenizer was ever saved without its settings.
    marian = {"tokenizer_class": "MarianTokenizer"}
    implied = json.dumps(marian | {"separate_vocabs": "target_vocab.json" in contents})
    contents.setdefault("tokenizer_config.json", implied.encode())
    return PublishedTokenizer(files.name, contents, {})


def hints_in(table: Table) -> Table:
    """The keys of config.json that AutoTokenizer chooses a class, or mends a pattern, by."""
    keys = ("model_type", "tokenizer_class", "transformers_version")
    return {key: table[key] for key in keys if table.get(key)}
