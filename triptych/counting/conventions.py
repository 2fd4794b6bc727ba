"""Why two honest counts of one model differ: the search behind `--expect`."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

from triptych.models.costs.formulas import active_parameters
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters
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
_IDLE_EXPERTS = "idle experts"


@dataclass(frozen=True)
class Convention:
    """A different model (`changes`), a part that is not counted (`omits`), or numbers that are no
    part of the model and are counted all the same (`adds`)."""

    description: str
    changes: dict[str, Any] = field(default_factory=dict)
    omits: str | None = None
    adds: int = 0

    def __str__(self) -> str:
        fields = ", ".join(f"{key}={str(value).lower()}" for key, value in self.changes.items())
        return f"{self.description} ({fields})" if fields else self.description


Conventions = tuple[Convention, ...]


def explain(
    config: TransformerConfig, expected: int, unused: Mapping[str, int]
) -> list[Conventions]:
    """Every smallest set of conventions under which the total is `expected`.

    That is `[()]` if it already is, and `[]` if no set will do. `unused` has the sizes of a
    checkpoint's unused tensors, by kind.
    """
    changes, omissions = [*_biases(config), *_other_models(config)], [*_omissions(config)]
    additions = [*_additions(config, unused)]
    # Only a change needs the model counted anew. The other two kinds are arithmetic on its parts.
    adding: dict[int, list[Conventions]] = defaultdict(list)
    for added in _subsets(additions):
        adding[sum(convention.adds for convention in added)].append(added)
    found: list[Conventions] = []
    for changed in _subsets(changes):
        if found and len(changed) > min(map(len, found)):
            break
        if (parts := _parts_under(config, changed)) is not None:
            for omitted in _subsets(omissions):
                gone = [convention.omits for convention in omitted]
                missing = expected - sum(n for part, n in parts.items() if part not in gone)
                found += [changed + omitted + added for added in adding.get(missing, [])]
    order, fewest = [*changes, *omissions, *additions], min(map(len, found), default=0)
    smallest = (each for each in found if len(each) == fewest)
    return sorted(smallest, key=lambda each: [*map(order.index, each)])


def _subsets(conventions: Sequence[Convention]) -> Iterator[Conventions]:
    """The smallest first."""
    for size in range(len(conventions) + 1):
        yield from itertools.combinations(conventions, size)


def _biases(config: TransformerConfig) -> Iterator[Convention]:
    def setting(names: Sequence[str], value: bool) -> dict[str, bool]:
        changes = {name: value for name in names if getattr(config, name) != value}
        if "attention_bias" in names and config.attention_output_bias not in (None, value):
            changes |= {"attention_bias": value, "attention_output_bias": value}
        return changes

    names = [name for name in _BIASES if name != "output_bias" or config.has_decoder]
    for value, description in ((False, "no biases"), (True, "biases everywhere")):
        if len((changes := setting(names, value)).keys() & names) > 1:
            yield Convention(description, changes)
    for name, value in itertools.product(names, (False, True)):
        if changes := setting([name], value):
            yield Convention(_with_or_without(_BIASES[name], value), changes)
    if config.attention_output_bias in (None, config.attention_bias):
        was = config.attention_bias
        changes = {"attention_bias": not was, "attention_output_bias": was}
        yield Convention(_with_or_without("biases on Q, K and V", not was), changes)
    if config.norm == "layer":
        yield _toggle(config, "norm_bias", "biases in the norms")


def _other_models(config: TransformerConfig) -> Iterator[Convention]:
    for tie, description in _TIES.items():
        possible = config.has_decoder and (tie != "all" or config.has_encoder)
        if possible and tie != config.tie_embeddings:
            yield Convention(description, {"tie_embeddings": tie})
    yield _toggle(config, "final_norm", "final norms")
    yield _toggle(config, "embedding_norm", "embedding norms")
    if config.positions == "learned":
        yield Convention("positions that are not learned", {"positions": "sinusoidal"})
    else:
        yield Convention(f"{config.max_len:,} learned positions", {"positions": "learned"})


def _omissions(config: TransformerConfig) -> Iterator[Convention]:
    yield Convention("norms left out", omits="layer_norm")
    yield Convention("embeddings left out", omits="embedding")
    if config.has_decoder:
        yield Convention("the output layer left out", omits="output")
    if config.num_experts:
        yield Convention("only the experts that a token goes through", omits=_IDLE_EXPERTS)


def _additions(config: TransformerConfig, unused: Mapping[str, int]) -> Iterator[Convention]:
    for kind, size in unused.items():
        yield Convention(f"the stored {kind} tensors counted", adds=size)
    if not config.has_decoder and "pooler" not in unused:
        yield Convention("with BERT's pooler", adds=config.d_model**2 + config.d_model)


def _toggle(config: TransformerConfig, name: str, what: str) -> Convention:
    value = not getattr(config, name)
    return Convention(_with_or_without(what, value), {name: value})


def _with_or_without(what: str, is_there: bool) -> str:
    return f"with {what}" if is_there else f"no {what.removeprefix('an ')}"


def _parts_under(config: TransformerConfig, conventions: Conventions) -> dict[str, int] | None:
    """None if the conventions contradict each other, or this model."""
    changes = [change for convention in conventions for change in convention.changes.items()]
    return _parts(config, frozenset(changes)) if len(dict(changes)) == len(changes) else None


@lru_cache(maxsize=1024)
def _parts(config: TransformerConfig, changes: frozenset[tuple[str, Any]]) -> dict[str, int] | None:
    try:
        changed = config.replace(**dict(changes))
    except InputError:
        return None
    parts = asdict(count := count_parameters(changed))
    idle = count.total - active_parameters(changed) if config.num_experts else 0
    return parts | {"feed_forward": count.feed_forward - idle, _IDLE_EXPERTS: idle}
