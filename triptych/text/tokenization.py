"""Between text and token ids."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from triptych_specs.errors import InputError

if TYPE_CHECKING:
    import tokenizers


@dataclass(frozen=True)
class Encoding:
    ids: list[int]
    types: list[int]
    closing: int = 0  # how many special tokens were put after the text

    def cut(self, length: int) -> list[int]:
        """The first ids, and still the closing ones."""
        return self.ids[: length - self.closing] + self.ids[len(self.ids) - self.closing :]


class Tokenizer(ABC):
    @abstractmethod
    def encode(self, text: str, pair: str | None = None) -> Encoding:
        """The whole text with its special tokens: never padded, never cut."""

    def encode_target(self, text: str) -> list[int]:
        """The ids of a text in the decoder's language."""
        return self.encode(text).ids

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The decoder's ids as text, without the special tokens."""

    @abstractmethod
    def piece(self, token_id: int, target: bool = False) -> str:
        """One token, for display."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...


class JsonTokenizer(Tokenizer):
    """A tokenizer of the tokenizers library."""

    def __init__(self, tokenizer: "tokenizers.Tokenizer") -> None:
        # A tokenizer file may ask for either, as all-MiniLM-L6-v2's does at 128 tokens.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer

    @classmethod
    def read(cls, path: Path) -> Self:
        import tokenizers

        with reading(path):
            return cls(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))

    def encode(self, text: str, pair: str | None = None) -> Encoding:
        check_text(text, pair)
        encoding = self._tokenizer.encode(text, pair)
        from_the_end = encoding.special_tokens_mask[::-1]
        closing = from_the_end.index(0) if 0 in from_the_end else 0
        return Encoding(encoding.ids, encoding.type_ids, closing)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def piece(self, token_id: int, target: bool = False) -> str:
        text = self._tokenizer.decode([token_id], skip_special_tokens=False)
        return text or self._tokenizer.id_to_token(token_id) or f"<{token_id}>"

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._tokenizer.to_str(), encoding="utf-8")


def check_text(*texts: str | None) -> None:
    """Python keeps the bytes of a command line that are not UTF-8 as lone surrogates."""
    for text in texts:
        try:
            (text or "").encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not UTF-8 at character {error.start + 1}") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """The tokenizer libraries raise plain exceptions, which do not name the file."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from None
