"""A config field that a port does not read, whichever field that is.

Where other faults add up to the same thing, they speak for it. Otherwise the reference is built
without the field, and so a new part needs no fault of its own.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from triptych.verify.check import faults
from triptych.verify.check.faults.fault import RARE, Change, Fault, Settings
from triptych.verify.check.probes import output_shape, shapes_of
from triptych.verify.check.sites import STACKS
from triptych.verify.check.spelling import keywords
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

Fields = tuple[str, ...]


def usual(fields: Iterable[str]) -> Settings:
    return {field: TransformerConfig.model_fields[field].default for field in fields}


def _without(config: TransformerConfig, *fields: str) -> TransformerConfig | None:
    """None unless a port of the config could compute that, from the weights that it is given."""
    try:
        other = config.replace(**usual(fields))
    except InputError:
        return None
    fits = shapes_of(other).items() <= shapes_of(config).items()
    return other if fits and output_shape(other, 1, 1) == output_shape(config, 1, 1) else None


@lru_cache(maxsize=4)
def effects(config: TransformerConfig) -> Mapping[str, Change]:
    """For each field that could be ignored, the other faults' values that would follow."""
    own, found = faults.defaults(config), {}
    for field, default in usual(dict(config)).items():
        if default != getattr(config, field) and (other := _without(config, field)):
            found[field] = {k: x for k, x in faults.defaults(other).items() if x != own.get(k, x)}
    return found


def uncovered(config: TransformerConfig) -> list[str]:
    """The fields that no other fault knows of."""
    known = {fault.field for fault in faults.FAULTS}
    return [field for field, change in effects(config).items() if not change and field not in known]


def _one_or_two(config: TransformerConfig) -> Iterator[Fields]:
    """A field may be valid only beside another, which then has to go too."""
    alone = uncovered(config)
    unusual = [f for f, x in usual(dict(config)).items() if x != getattr(config, f)]
    bound = [field for field in unusual if field not in effects(config)]
    pairs = *itertools.combinations(alone, 2), *itertools.product(alone, bound)
    yield from (fields for fields in (*zip(alone), *pairs) if _without(config, *fields))


IGNORED = Fault(
    sites=lambda config: [STACKS[config.stacks[-1]]],  # which stands for the whole model
    apply=lambda *_: None,  # `Altered` builds the reference from the other config
    cause="ignored-setting",
    does=lambda _, fields: f"computes as with {keywords(usual(fields))}",
    fix="do what docs/config.md says of that field",
    candidates=_one_or_two,
    cost=RARE,
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    yield from effects(config).values()
