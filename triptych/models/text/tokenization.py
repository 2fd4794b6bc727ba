"""What any tokenizer does, and one that needs nothing but a tokenizer.json."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from triptych_specs.errors import InputError

if TYPE_CHECKING:
    import tokenizers

Messages = Sequence[Mapping[str, object]]  # a conversation: each has a "role", most a "content"

NO_CHAT_TEMPLATE = "this model has no chat template, so it takes plain text"
_QUICK_TO_ENCODE = 100_000  # characters
_ROLES = {  # a tokenizer.json does not say what its special tokens are for
    **{"<s>": "bos_token", "</s>": "eos_token", "<|endoftext|>": "eos_token"},
    **{f"<{role}>": f"{role}_token" for role in ("bos", "eos", "pad", "unk", "mask")},
    **{f"[{role.upper()}]": f"{role}_token" for role in ("pad", "unk", "cls", "sep", "mask")},
}


@dataclass(frozen=True)
class Encoding:
    ids: list[int]
    types: list[int]
    closing: int = 0  # how many special tokens were put after the text
    opening: int = 0  # and before it
    details: "tokenizers.Encoding | None" = field(default=None, compare=False, repr=False)

    @classmethod
    def marked(
        cls,
        ids: list[int],
        types: list[int],
        is_special: list[int],
        details: "tokenizers.Encoding | None",
    ) -> Self:
        if 0 not in is_special:
            return cls(ids, types, details=details)
        return cls(ids, types, is_special[::-1].index(0), is_special.index(0), details)

    def cut(self, length: int) -> list[int]:
        """The first ids, and still the closing ones."""
        return self.ids[: length - self.closing] + self.ids[len(self.ids) - self.closing :]

    def cut_start(self, length: int) -> list[int]:
        """The last ids, and still the opening ones."""
        opening = min(self.opening, length - 1)
        return self.ids[:opening] + self.ids[opening - length :]


class Tokenizer(ABC):
    @abstractmethod
    def encode(self, text: str, pair: str | None = None, limit: int | None = None) -> Encoding:
        """The text with its special tokens: never padded, and cut only to a given `limit`."""

    def encode_target(self, text: str) -> list[int]:
        """The ids of a text in the decoder's language."""
        return self.encode(text).ids

    @abstractmethod
    def encode_all(
        self, texts: list[str], target: bool = False, special_tokens: bool = True
    ) -> list[list[int]]:
        """The ids of many texts, on all cores. A `target` is in the decoder's language."""

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids of a conversation, up to where the assistant's answer starts."""
        raise InputError(NO_CHAT_TEMPLATE)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The decoder's ids as text, without the special tokens."""

    @abstractmethod
    def piece(self, token_id: int, target: bool = False) -> str:
        """One token, for display."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @property
    def size(self) -> int:
        """One more than its largest id, if that is known."""
        return 0

    @property
    def trained_length(self) -> int | None:
        """Where a sentence-transformers model's texts were cut in training."""
        return None

    def excerpt(self, text: str, limit: int, from_end: bool = False) -> str:
        """The text or, of a huge one, a part that still has far more than `limit` tokens."""
        size = _QUICK_TO_ENCODE
        while size < len(text):
            part = text[-size:] if from_end else text[:size]
            if len(self.encode(part).ids) > 2 * limit:
                return part
            size *= 4
        return text


class JsonTokenizer(Tokenizer):
    """A tokenizer of the tokenizers library."""

    def __init__(self, tokenizer: "tokenizers.Tokenizer", truncation_side: str = "right") -> None:
        # A tokenizer file may ask for either, as all-MiniLM-L6-v2's does at 128 tokens.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer, self._truncation_side = tokenizer, truncation_side
        self._is_from_a_run = _is_from_a_run(tokenizer)

    def encode(self, text: str, pair: str | None = None, limit: int | None = None) -> Encoding:
        check_text(text, pair)
        # A run's model was trained with a literal "</s>" as text. No file or copy keeps this flag.
        self._tokenizer.encode_special_tokens = self._is_from_a_run
        if limit is not None:
            self._tokenizer.enable_truncation(limit, direction=self._truncation_side)
        try:
            encoding = self._tokenizer.encode(text, pair)
        finally:
            self._tokenizer.no_truncation()
        return Encoding.marked(
            encoding.ids, encoding.type_ids, encoding.special_tokens_mask, encoding
        )

    def encode_all(
        self, texts: list[str], target: bool = False, special_tokens: bool = True
    ) -> list[list[int]]:
        self._tokenizer.encode_special_tokens = self._is_from_a_run
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def piece(self, token_id: int, target: bool = False) -> str:
        name = self._tokenizer.id_to_token(token_id) or f"<{token_id}>"
        if name.startswith("▁"):  # sentencepiece's space, which a decoder drops from a first token
            return name.replace("▁", " ")
        # A run's decoder drops a leading space too, and byte-level vocabularies spell that as "Ġ".
        text = self._tokenizer.decode([token_id], skip_special_tokens=False)
        return text or name.replace("Ġ", " ")

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._tokenizer.to_str(), encoding="utf-8")

    @property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=-1) + 1

    def settings(self) -> dict[str, object]:
        """A tokenizer_config.json with which transformers adds no rule of its own."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": self._is_from_a_run,
            **{_ROLES[token]: token for token in special if token in _ROLES},
        }


def _is_from_a_run(tokenizer: "tokenizers.Tokenizer") -> bool:
    """Whether `triptych train` made it, which its special tokens and its decoder show."""
    added = {i: token.content for i, token in tokenizer.get_added_tokens_decoder().items()}
    is_sequence = type(tokenizer.decoder).__name__ == "Sequence"
    return is_sequence and added == {0: "<pad>", 1: "<s>", 2: "</s>"}


def check_text(*texts: str | None) -> None:
    """Python keeps the bytes of a command line that are not UTF-8 as lone surrogates."""
    for text in texts:
        try:
            (text or "").encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not UTF-8 at character {error.start + 1}") from None
