"""A stream of inputs to a stream of results: in order, in batches, and in bounded memory."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from triptych.models.generation.decoding import batches_by_length
from triptych.models.generation.memory_check import require_memory_for_one
from triptych.models.generation.request import Request, check_settings, longest_input, make_request
from triptych.models.generation.settings import GenerationSettings
from triptych.models.text.tokenization import Encoding, Messages, Tokenizer
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, require_at_least

Decode = Callable[[list[Request], GenerationSettings], list[list[int]]]
Prompt = str | Messages

BATCHES_AHEAD = 8  # more would sort lengths better, and delay the first result


@dataclass(frozen=True)
class Generated:
    """What was generated for one input, without the prompt or the start token."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    truncated: bool = False  # the input was cut


@dataclass(frozen=True)
class Line:
    request: Request | None  # None for a blank line
    truncated: bool = False


class Lines:
    def __init__(
        self, config: TransformerConfig, settings: GenerationSettings, tokenizer: Tokenizer | None
    ) -> None:
        check_settings(config, settings)
        require_memory_for_one(config, settings)
        self._config, self._settings, self._tokenizer = config, settings, tokenizer

    def read(
        self, texts: Iterable[Prompt], truncate: bool = False, chat: bool = False
    ) -> Iterator[Line]:
        """Tokenize and check each input. With `chat`, a text is a user's message."""
        numbered = enumerate(texts, start=1)
        return self._requests(self._encode(text, n, truncate, chat) for n, text in numbered)

    def read_ids(self, inputs: Iterable[Sequence[int]]) -> Iterator[Line]:
        return self._requests((self._without_padding(ids), False) for ids in inputs)

    def generate(
        self, lines: Iterator[Line], decode: Decode, batch_size: int
    ) -> Iterator[Generated]:
        """Yield each result as soon as all before it are known."""
        require_at_least(1, batch_size=batch_size)
        batch_size = int(batch_size)  # one of NumPy's could overflow
        ahead = batch_size * BATCHES_AHEAD if batch_size > 1 else 1
        for window in _windows(lines, ahead):
            requests = {i: line.request for i, line in enumerate(window) if line.request}
            batches = batches_by_length(requests, batch_size)
            results: dict[int, list[int]] = {}
            for index, line in enumerate(window):
                if line.request and index not in results:
                    batch = next(batches)
                    decoded = decode([requests[i] for i in batch], self._settings)
                    results.update(zip(batch, decoded, strict=True))
                tokens = results.get(index, [])
                text = self._tokenizer.decode(tokens) if self._tokenizer else ""
                yield Generated(text, tokens, line.truncated)

    def _encode(
        self, text: Prompt, number: int, truncate: bool, chat: bool
    ) -> tuple[list[int] | None, bool]:
        assert self._tokenizer is not None
        limit, is_source = longest_input(self._config, self._settings), self._config.has_encoder
        if isinstance(text, str):
            if not text.strip():
                return None, False
            excerpt = self._tokenizer.excerpt(text, limit, from_end=not is_source)
            if len(excerpt) < len(text) and not truncate:
                raise InputError(
                    f"line {number} has far more tokens than the limit of {limit} that max_len "
                    "leaves; --truncate cuts text"
                )
            text = [{"role": "user", "content": excerpt}] if chat else excerpt
        if isinstance(text, str):
            encoding = self._tokenizer.encode(text)
        else:
            ids = self._tokenizer.encode_chat(_checked_messages(text))
            encoding = Encoding(ids, [0] * len(ids), opening=1)
        if not truncate or len(encoding.ids) <= limit:
            return encoding.ids, False
        # A prompt goes on from its end, so that is the part to keep.
        return encoding.cut(limit) if is_source else encoding.cut_start(limit), True

    def _without_padding(self, ids: Sequence[int]) -> list[int]:
        pad_id = self._config.pad_id(self._config.stacks[0])
        try:
            return [token for token in map(operator.index, ids) if token != pad_id]
        except TypeError:
            raise InputError("each input must be a sequence of whole token ids") from None

    def _requests(self, inputs: Iterable[tuple[list[int] | None, bool]]) -> Iterator[Line]:
        previous, repeat = None, 0
        for number, (ids, truncated) in enumerate(inputs, start=1):
            if ids is None:
                yield Line(None)
                continue
            previous, repeat = ids, repeat + 1 if ids == previous else 0
            try:
                yield Line(make_request(self._config, self._settings, ids, repeat), truncated)
            except InputError as error:
                raise InputError(f"line {number} {error}") from None


def as_prompts(texts: Prompt | Iterable[Prompt]) -> Iterable[Prompt]:
    """A text, or a list of messages, is one input."""
    is_chat = isinstance(texts, Sequence) and bool(texts) and isinstance(texts[0], Mapping)
    return cast(Iterable[Prompt], [texts] if is_chat or isinstance(texts, str | Mapping) else texts)


def _checked_messages(messages: object) -> Messages:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f"each input must be a string or a list of messages, not {type(messages).__name__}"
        )
    for message in messages:
        keys = message.keys() if isinstance(message, Mapping) else set()
        if "role" not in keys or not keys & {"content", "tool_calls", "function_call"}:
            raise InputError(
                f"each message must have a role and a content or tool_calls, not {message!r:.60}"
            )
    return messages


def _windows(lines: Iterator[Line], size: int) -> Iterator[list[Line]]:
    """Runs of lines. Those before a bad one are still yielded, so that no work is lost."""
    window = []
    try:
        for line in lines:
            window.append(line)
            if len(window) == size:
                yield window
                window = []
    except InputError:
        yield window
        raise
    yield window
