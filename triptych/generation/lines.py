"""A stream of inputs to a stream of results: in order, in batches, and in bounded memory."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from triptych.generation.decoding import batches_by_length
from triptych.generation.request import Request, check_settings, longest_input, make_request
from triptych.generation.room import require_room_for_one
from triptych.generation.settings import GenerationSettings
from triptych.text.tokenization import Tokenizer
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, require_at_least

Decode = Callable[[list[Request], GenerationSettings], list[list[int]]]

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
        require_room_for_one(config, settings)
        self._config, self._settings, self._tokenizer = config, settings, tokenizer

    def read(self, texts: Iterable[str], truncate: bool = False) -> Iterator[Line]:
        """Tokenize and check each text."""
        return self._requests(self._encode(text, truncate) for text in texts)

    def read_ids(self, inputs: Iterable[Sequence[int]]) -> Iterator[Line]:
        return self._requests((self._without_padding(ids), False) for ids in inputs)

    def generate(
        self, lines: Iterator[Line], decode: Decode, batch_size: int
    ) -> Iterator[Generated]:
        """Yield each result as soon as all before it are known."""
        require_at_least(1, batch_size=batch_size)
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

    def _encode(self, text: str, truncate: bool) -> tuple[list[int] | None, bool]:
        if not isinstance(text, str):
            raise InputError(f"each input must be a string, not {type(text).__name__}")
        if not text.strip():
            return None, False
        assert self._tokenizer is not None
        encoding, limit = self._tokenizer.encode(text), longest_input(self._config, self._settings)
        if not truncate or len(encoding.ids) <= limit:
            return encoding.ids, False
        # A prompt goes on from its end, so that is the part to keep.
        return encoding.cut(limit) if self._config.has_encoder else encoding.ids[-limit:], True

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
