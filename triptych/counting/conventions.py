"""Why two honest counts of one model differ: the search behind `--expect`."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from triptych.counting.subject import Subject
from triptych.models.costs.formulas import idle_parameters, parameters_by_part
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

_BIASES = {
    "attention_bias": "attention biases",
    "feed_forward_bias": "feed-forward biases",
    "output_bias": "an output bias",
    "router_bias": "a router bias",
}
_TIES = {
    "none": "no tables tied",
    "decoder": "the output layer tied to the target table only",
    "all": "one table for source, target and output",
}
_OMISSIONS = {
    "layer_norm": "norms left out",
    "embedding": "embeddings left out",
    "output": "the output layer left out",
    "idle experts": "only the experts that a token goes through",
    "towers": "the text model alone",
}


@dataclass(frozen=True)
class Convention:
    """A different model (`changes`), a part that is not counted (`omits`), or numbers that are no
    part of the model and are counted all the same (`adds`)."""

    description: str
    changes: Mapping[str, object] = field(default_factory=dict)
    omits: str | None = None
    adds: int = 0

    def __str__(self) -> str:
        fields = ", ".join(f"{key}={str(value).lower()}" for key, value in self.changes.items())
        return f"{self.description} ({fields})" if fields else self.description


Conventions = tuple[Convention, ...]


def explain(subject: Subject, expected: int) -> list[Conventions]:
    """Every smallest set of conventions under which the total is `expected`.

    That is `[()]` if it already is, and `[]` if no set will do.
    """
    config, additions = subject.config, [*_additions(subject)]
    changes = [*_biases(config), *_other_models(config)] if config else []
    as_it_is = _by_omission(subject.parts, subject.idle or 0) | {"towers": subject.towers}
    as_it_is["kept"] -= subject.towers
    # Untying gives a tied model an output layer to leave out.
    optional = [x for x in _OMISSIONS if as_it_is[x] or (x == "output" and config)]
    omissions = [Convention(_OMISSIONS[part], omits=part) for part in optional]
    # Only a change needs the model counted anew. The other two kinds are arithmetic on its parts.
    adding: dict[int, list[Conventions]] = defaultdict(list)
    for added in _subsets(additions):
        adding[sum(convention.adds for convention in added)].append(added)
    found: list[Conventions] = []
    for changed in _subsets(changes):
        if found and len(changed) > min(map(len, found)):
            break
        if (parts := _parts_under(config, changed) if config else as_it_is) is not None:
            parts = parts | {"towers": subject.towers}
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

    absent = {"output_bias": not config.has_decoder, "router_bias": not config.num_experts}
    names = [name for name in _BIASES if not absent.get(name)]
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


def _additions(subject: Subject) -> Iterator[Convention]:
    config, extras, where = subject.config, subject.extras, "the"
    if subject.stored:
        extras, where = Counter(), "the stored"
        for tensor in subject.stored.unused:
            extras[tensor.kind] += tensor.size
    for kind, size in (+extras).items():
        yield Convention(f"{where} {kind} tensors counted", adds=size)
    if config and not config.has_decoder and "pooler" not in extras:
        yield Convention("with BERT's pooler", adds=config.d_model**2 + config.d_model)


def _toggle(config: TransformerConfig, name: str, what: str) -> Convention:
    value = not getattr(config, name)
    return Convention(_with_or_without(what, value), {name: value})


def _with_or_without(what: str, is_there: bool) -> str:
    return f"with {what}" if is_there else f"no {re.sub('^an? ', '', what)}"


def _parts_under(config: TransformerConfig, conventions: Conventions) -> dict[str, int] | None:
    """None if the conventions contradict each other, or this model."""
    changes = [change for convention in conventions for change in convention.changes.items()]
    return _parts(config, frozenset(changes)) if len(dict(changes)) == len(changes) else None


@lru_cache(maxsize=1024)
def _parts(
    config: TransformerConfig, changes: frozenset[tuple[str, object]]
) -> dict[str, int] | None:
    try:
        changed = config.replace(**dict(changes))
    except InputError:
        return None
    return _by_omission(parameters_by_part(changed), idle_parameters(changed))


def _by_omission(parts: Counter[str], idle: int) -> dict[str, int]:
    optional = {"layer_norm": parts["norms"], "embedding": parts["embeddings"]}
    optional |= {"output": parts["output"], "idle experts": idle}
    return optional | {"kept": parts.total() - sum(optional.values())}
