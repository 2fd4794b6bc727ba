"""Marian's tokenizer: sentencepiece cuts the text up, and a separate vocabulary numbers it."""

import re
from collections.abc import Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from triptych.checkpoints.files import Files
from triptych.system.config_files import read_table
from triptych.text.tokenization import Encoding, Tokenizer, check_text, reading
from triptych_specs.errors import InputError

_END, _UNKNOWN = "</s>", "<unk>"
_SPECIALS = (_END, _UNKNOWN, "<pad>")


class _Language:
    def __init__(self, model: Path, vocabulary: Path) -> None:
        with reading(model):
            self.model = SentencePieceProcessor(model_file=str(model))
        self.ids: dict[str, int] = read_table(vocabulary)
        if _END not in self.ids or _UNKNOWN not in self.ids:
            raise InputError(f"{vocabulary} lacks {_END} or {_UNKNOWN}")
        self.pieces = {token_id: piece for piece, token_id in self.ids.items()}
        self.files = {path.name: path.read_bytes() for path in (model, vocabulary)}

    def encode(self, text: str) -> list[int]:
        check_text(text)
        pieces: list[str] = []
        # A leading >>fra<< picks a multilingual model's target language.
        for index, part in enumerate(re.split(f"(^>>.*?<<|{'|'.join(_SPECIALS)})", text)):
            pieces += [part] if index % 2 else self.model.encode(part, out_type=str)
        return [self.ids.get(piece, self.ids[_UNKNOWN]) for piece in [*pieces, _END]]


class MarianTokenizer(Tokenizer):
    def __init__(self, files: Files) -> None:
        vocabulary = files.require("vocab.json")
        target_vocabulary = files.find("target_vocab.json") or vocabulary
        self._source = _Language(files.require("source.spm"), vocabulary)
        self._target = _Language(files.require("target.spm"), target_vocabulary)

    def encode(self, text: str, pair: str | None = None) -> Encoding:
        if pair is not None:
            raise InputError("a Marian tokenizer takes one text, not a pair")
        ids = self._source.encode(text)
        return Encoding(ids, [0] * len(ids), closing=1)

    def encode_target(self, text: str) -> list[int]:
        return self._target.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [self._target.pieces.get(token_id, _UNKNOWN) for token_id in ids]
        text = self._target.model.decode_pieces([p for p in pieces if p not in _SPECIALS])
        return text.replace("▁", " ").strip()  # a piece of the other language keeps its mark

    def piece(self, token_id: int, target: bool = False) -> str:
        language = self._target if target else self._source
        return language.pieces.get(token_id, _UNKNOWN).replace("▁", " ")

    def save(self, folder: Path) -> None:
        for name, content in (self._source.files | self._target.files).items():
            (folder / name).write_bytes(content)
