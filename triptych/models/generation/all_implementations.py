"""Several implementations on one stream of texts, as `generate --impl all` runs them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from triptych.models.generation.lines import Generated
from triptych_specs.errors import InputError

Stream = Callable[[Iterable[str]], Iterator[Generated]]


def stream_side_by_side(
    streams: Mapping[str, Stream], texts: Iterable[str]
) -> Iterator[dict[str, Generated]]:
    """Each text's results by name. The texts are read once."""
    copies = map(_raising, itertools.tee(_catching(texts), len(streams)))
    running = [stream(copy) for stream, copy in zip(streams.values(), copies, strict=True)]
    for results in zip(*running, strict=True):
        yield dict(zip(streams, results, strict=True))


def _catching(texts: Iterable[str]) -> Iterator[str | InputError]:
    """A reading error becomes an item, so that it reaches every copy at the same place."""
    try:
        yield from texts
    except InputError as error:
        yield error


def _raising(items: Iterator[str | InputError]) -> Iterator[str]:
    for item in items:
        if isinstance(item, InputError):
            raise item
        yield item
