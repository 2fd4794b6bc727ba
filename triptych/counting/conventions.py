"""Why two honest counts of one model differ: the search behind `--expect`."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from triptych_specs.config import TransformerConfig
from triptych_specs.counts import symbol_values, tally_parts
from triptych_specs.errors import InputError

_BIASES = {
    "attention_bias": "attention biases",
    "feed_forward_bias": "feed-forward biases",
    "output_bias": "an output bias",
}
_TIES = {
    "none": "no tables tied",
    "decoder": "the output layer tied to the target table only",
    "all": "one table for source, target and output",
}


@dataclass(frozen=True)
class Convention:
    """A different model (`changes`), a part that is not counted (`omits`), or stored numbers
    that are no part of the model and are counted all the same (`adds`)."""

    description: str
    changes: dict[str, Any] = field(default_factory=dict)
    omits: str | None = None
    adds: int = 0

    def __str__(self) -> str:
        fields = ", ".join(f"{key}={str(value).lower()}" for key, value in self.changes.items())
        return f"{self.description} ({fields})" if fields else self.description


def explain(
    config: TransformerConfig, expected: int, unused: Mapping[str, int]
) -> list[tuple[Convention, ...]]:
    """Every smallest set of conventions under which the total is `expected`.

    That is `[()]` if it already is, and `[]` if no set will do. `unused` has the sizes of a
    checkpoint's unused tensors, by kind.
    """
    conventions = list(_conventions(config))
    conventions += [
        Convention(f"the stored {kind} tensors counted", adds=n) for kind, n in unused.items()
    ]
    for size in range(len(conventions) + 1):
        found = [
            chosen
            for chosen in itertools.combinations(conventions, size)
            if _total(config, chosen) == expected
        ]
        if found:
            return found
    return []


def _conventions(config: TransformerConfig) -> Iterator[Convention]:
    def toggle(name: str, what: str) -> Convention:
        is_on = getattr(config, name)
        description = f"no {what.removeprefix('an ')}" if is_on else f"with {what}"
        return Convention(description, {name: not is_on})

    biases = [name for name in _BIASES if name != "output_bias" or config.has_decoder]
    for value, description in ((False, "no biases"), (True, "biases everywhere")):
        changes = {name: value for name in biases if getattr(config, name) != value}
        if len(changes) > 1:
            yield Convention(description, changes)
    yield from (toggle(name, _BIASES[name]) for name in biases)
    for tie, description in _TIES.items():
        possible = config.has_decoder and (tie != "all" or config.has_encoder)
        if possible and tie != config.tie_embeddings:
            yield Convention(description, {"tie_embeddings": tie})
    yield toggle("final_norm", "final norms")
    yield toggle("embedding_norm", "embedding norms")
    if config.positions == "learned":
        yield Convention("positions that are not learned", {"positions": "sinusoidal"})
    else:
        yield Convention(f"{config.max_len:,} learned positions", {"positions": "learned"})
    yield Convention("norms left out", omits="layer_norm")
    yield Convention("embeddings left out", omits="embedding")
    if config.has_decoder:
        yield Convention("the output layer left out", omits="output")


def _total(config: TransformerConfig, conventions: tuple[Convention, ...]) -> int | None:
    """None if the conventions contradict each other, or this model."""
    changes = [change for convention in conventions for change in convention.changes.items()]
    if len(dict(changes)) < len(changes):
        return None
    parts = _parts(config, frozenset(changes))
    omitted = {convention.omits for convention in conventions}
    if parts is None:
        return None
    added = sum(convention.adds for convention in conventions)
    return added + sum(n for part, n in parts.items() if part not in omitted)


@lru_cache(maxsize=1024)
def _parts(config: TransformerConfig, changes: frozenset[tuple[str, Any]]) -> dict[str, int] | None:
    try:
        changed = config.replace(**dict(changes))
    except InputError:
        return None
    values = symbol_values(changed)
    return {part: tally.total.evaluate(values) for part, tally in tally_parts(changed).items()}
