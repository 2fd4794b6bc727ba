"""A checkpoint's tokenizer, held as the contents of its files until text is first used."""

import codecs
import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.models.text.tokenization import (
    NO_CHAT_TEMPLATE,
    Encoding,
    JsonTokenizer,
    Messages,
    Tokenizer,
    check_text,
)
from triptych.system.config_files import Table, reading
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

NAMED_TEMPLATES = "additional_chat_templates"  # a folder
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "sentence_bert_config.json",
)
# What a tokenizer is made from if there is no tokenizer.json, or if its class cannot use one.
VOCABULARY_FILES = (
    *("vocab.json", "merges.txt", "vocab.txt", "bpe.codes", "dict.txt", "emoji.json"),
    *("spiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
    *("source.spm", "target.spm", "target_vocab.json"),
)
TOKENIZER_FILES = ("tokenizer.json", *SETTINGS_FILES, *VOCABULARY_FILES)

# What transformers does around a tokenizer.json, by a setting or by its class's default.
_BEYOND_THE_FILE = (
    "clean_up_tokenization_spaces",
    "model_input_names",
    "split_special_tokens",
    "truncation_side",
)
_SAMPLE_TOKENS = 2000


class PublishedTokenizer(Tokenizer):
    """Someone else's tokenizer, read by transformers' AutoTokenizer and never with remote code.

    `hints` are the keys of config.json that AutoTokenizer chooses a class by.
    """

    def __init__(self, name: str, files: Mapping[str, bytes], hints: Table) -> None:
        self._name, self._hints = name, dict(hints)
        self._files = {key: data.removeprefix(codecs.BOM_UTF8) for key, data in files.items()}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._name, self._files, self._hints)

    def encode(self, text: str, pair: str | None = None, limit: int | None = None) -> Encoding:
        encoded = self._call(
            text,
            pair,
            truncation=limit is not None,
            max_length=limit,
            return_special_tokens_mask=True,
        )
        ids = encoded["input_ids"]
        types = encoded.get("token_type_ids", [0] * len(ids))
        details = encoded.encodings[0] if encoded.encodings else None
        return Encoding.marked(ids, types, encoded["special_tokens_mask"], details)

    def encode_target(self, text: str) -> list[int]:
        check_text(text)
        return self._call(text_target=text)["input_ids"]

    def encode_all(
        self, texts: list[str], target: bool = False, special_tokens: bool = True
    ) -> list[list[int]]:
        side = {"text_target" if target else "text": texts}
        return self._call(**side, add_special_tokens=special_tokens)["input_ids"]

    def encode_chat(self, messages: Messages) -> list[int]:
        if not self._theirs.chat_template:
            raise InputError(NO_CHAT_TEMPLATE)
        check_text(*(str(message.get("content")) for message in messages))
        try:
            # The template writes any BOS itself, so the tokenizer adds none.
            return self._theirs.apply_chat_template(
                [dict(message) for message in messages],
                add_generation_prompt=True,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template fails on these messages: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        # A model's table may have more rows than its tokenizer has tokens.
        known = ids if self._backend else [token for token in ids if self._name_of(token)]
        return self._theirs.decode(list(known), skip_special_tokens=True)

    def piece(self, token_id: int, target: bool = False) -> str:
        if self._backend:
            return self._backend.piece(token_id)
        name = self._name_of(token_id) if target else self._source_names.get(token_id)
        return (name or f"<{token_id}>").replace("▁", " ")

    def save(self, folder: Path) -> None:
        """Writes the tokenizer.json that transformers ended up with, and not the published one."""
        settings = self._table("tokenizer_config.json")
        settings["tokenizer_class"] = type(self._theirs).__name__
        settings |= {key: getattr(self._theirs, key) for key in _BEYOND_THE_FILE}
        files = dict(self._files)
        if isinstance(templates := self._theirs.chat_template, dict):  # these need no folder
            settings["chat_template"] = [{"name": k, "template": x} for k, x in templates.items()]
            files.pop("chat_template.jinja", None)
        files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
        for name in SETTINGS_FILES + VOCABULARY_FILES:
            if name in files:
                (folder / name).write_bytes(files[name])
        if self._backend:
            self._backend.save(folder)

    @property
    def size(self) -> int:
        return self._backend.size if self._backend else max(self._source_names) + 1

    @property
    def trained_length(self) -> int | None:
        length = self._table("sentence_bert_config.json").get("max_seq_length")
        if length is not None and (type(length) is not int or length < 1):
            raise InputError(f"sentence_bert_config.json sets max_seq_length to {length!r}")
        return length

    @cached_property
    def _theirs(self) -> "PreTrainedTokenizerBase":
        for name in self._files:  # transformers does not say which file it could not parse
            if name.endswith(".json"):
                self._table(name)
            elif name.endswith((".txt", ".jinja")):
                self._text(name)
        settings = self._table("tokenizer_config.json")
        code = settings.get("auto_map")
        if code.get("AutoTokenizer") if isinstance(code, dict) else code:
            raise InputError(f"the tokenizer of {self._name} is custom code (auto_map)")
        if settings.get("fast_tokenizer_files") not in (None, [], ["tokenizer.json"]):
            raise InputError(f"the tokenizer of {self._name} sets fast_tokenizer_files")
        try:
            tokenizer = _auto_tokenizer(self._files, self._hints)
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(f"cannot read the tokenizer of {self._name}: {reason}") from None
        # Without its vocabulary, transformers makes a tokenizer that knows no words.
        needed = set(tokenizer.vocab_files_names.values()) - {"tokenizer.json"}
        missing = sorted(needed - self._files.keys()) if tokenizer.is_fast else []
        if missing and not self._files.keys() & {"tokenizer.json", "tokenizer.model"}:
            raise InputError(
                f"{self._name} has no {missing[0]}, which its {type(tokenizer).__name__} needs"
            )
        return tokenizer

    @cached_property
    def _backend(self) -> JsonTokenizer | None:
        """The part that a tokenizer.json can hold. Tokenizers written in Python have none."""
        import tokenizers

        if not self._theirs.is_fast:
            return None
        return JsonTokenizer(tokenizers.Tokenizer.from_str(self._theirs.backend_tokenizer.to_str()))

    @cached_property
    def _source_names(self) -> dict[int, str]:
        return {token_id: name for name, token_id in self._theirs.get_vocab().items()}

    def _call(self, *texts: str | None, **options: object) -> "BatchEncoding":
        check_text(*texts)
        tokenizer = self._theirs
        try:
            return tokenizer(*texts, **options, verbose=False)
        except Exception as error:  # a vocabulary's faults show only when it is used
            raise InputError(f"the tokenizer of {self._name} fails: {error}") from None

    def _name_of(self, token_id: int) -> str | None:
        try:
            return self._theirs.convert_ids_to_tokens(int(token_id))
        except (IndexError, KeyError):
            return None

    def _table(self, filename: str) -> Table:
        text = self._text(filename) if filename in self._files else "{}"
        with reading(f"{filename} of {self._name}"):
            return dict(json.loads(text))

    def _text(self, filename: str) -> str:
        with reading(f"{filename} of {self._name}"):
            return self._files[filename].decode()


class SavedTokenizer(PublishedTokenizer):
    """A tokenizer.json in our own format, which has every rule and so needs no transformers."""

    def encode(self, text: str, pair: str | None = None, limit: int | None = None) -> Encoding:
        if self._settings.get("split_special_tokens"):
            return super().encode(text, pair, limit)
        encoding = self._backend.encode(text, pair, limit)
        if "token_type_ids" in self._settings.get("model_input_names", ["token_type_ids"]):
            return encoding
        return replace(encoding, types=[0] * len(encoding.ids))

    def encode_target(self, text: str) -> list[int]:
        return self.encode(text).ids

    def encode_all(
        self, texts: list[str], target: bool = False, special_tokens: bool = True
    ) -> list[list[int]]:
        if self._settings.get("split_special_tokens"):
            return super().encode_all(texts, target, special_tokens)
        return self._backend.encode_all(texts, target, special_tokens)

    def encode_chat(self, messages: Messages) -> list[int]:
        if not self._settings:
            raise InputError(NO_CHAT_TEMPLATE)
        return super().encode_chat(messages)

    def decode(self, ids: Sequence[int]) -> str:
        if self._settings.get("clean_up_tokenization_spaces") and not self._is_byte_pairs:
            return super().decode(ids)
        return self._backend.decode(ids)

    def save(self, folder: Path) -> None:
        for name, data in self._files.items():
            (folder / name).write_bytes(data)

    @cached_property
    def _backend(self) -> JsonTokenizer:
        import tokenizers

        with reading(f"tokenizer.json of {self._name}"):
            tokenizer = tokenizers.Tokenizer.from_buffer(self._files["tokenizer.json"])
        return JsonTokenizer(tokenizer, self._settings.get("truncation_side", "right"))

    @cached_property
    def _settings(self) -> Table:
        return self._table("tokenizer_config.json")

    @cached_property
    def _is_byte_pairs(self) -> bool:
        """transformers never cleans up the spaces in these."""
        return self._table("tokenizer.json")["model"].get("type") == "BPE"


def publish(tokenizer: Tokenizer, folder: Path, hints: Table, with_types: bool) -> dict[str, int]:
    """Save it for AutoTokenizer, and try that out. Returns the ids of "bos", "eos" and "pad"."""
    tokenizer.save(folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    if "tokenizer_config.json" not in files:
        inputs = ["input_ids", *["token_type_ids"] * with_types, "attention_mask"]
        settings = SavedTokenizer("the export", files, {})._backend.settings()
        text = json.dumps(settings | {"model_input_names": inputs}, indent=2) + "\n"
        files["tokenizer_config.json"] = text.encode()
        (folder / "tokenizer_config.json").write_bytes(text.encode())
    reopened = PublishedTokenizer("the export", files, hints)
    sample = tokenizer.decode(range(min(tokenizer.size, _SAMPLE_TOKENS)))
    if reopened.encode(sample).ids != tokenizer.encode(sample).ids:
        raise InputError(
            f"beside a {hints['model_type']} model, transformers reads this tokenizer as a "
            f"{type(reopened._theirs).__name__}, which gives other token ids"
        )
    ids = {role: getattr(reopened._theirs, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    return {
        role: token for role, token in ids.items() if token is not None and token < tokenizer.size
    }


def _auto_tokenizer(files: Mapping[str, bytes], hints: Table) -> "PreTrainedTokenizerBase":
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    config = AutoConfig.for_model(**hints) if "model_type" in hints else PreTrainedConfig(**hints)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
        Path(folder, NAMED_TEMPLATES).mkdir()
        for name, data in files.items():
            if Path(folder, name).parent.is_dir():
                Path(folder, name).write_bytes(data)
        if "model_type" in hints:  # `fix_mistral_regex` looks for the file itself
            Path(folder, "config.json").write_text(json.dumps(hints), encoding="utf-8")
        return AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
