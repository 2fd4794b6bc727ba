"""The ways in which a Transformer can differ from the reference.

A fault is a small replacement for one of the reference's parts: a weight, an attribute, a config
field, a method or a module. Each is declared once, in the file of its topic, beside the
`combinations` of values that one slip brings about together.
"""

from collections.abc import Iterable
from functools import lru_cache
from types import ModuleType

from triptych.verify.check.faults import (
    attention,
    embeddings,
    experts,
    feed_forward,
    ignored,
    masks,
    norms,
    relative,
    rotary,
    tensors,
    wiring,
)
from triptych.verify.check.faults.fault import Change, Fault, Key, Value, Variant, in_each_scope
from triptych_specs.config import TransformerConfig


def _faults_of(*topics: ModuleType) -> tuple[Fault, ...]:
    return tuple(x for topic in topics for x in vars(topic).values() if isinstance(x, Fault))


# Of two changes that explain the same at the same cost, the earlier one is reported.
TOPICS = (
    wiring,
    norms,
    feed_forward,
    experts,
    masks,
    rotary,
    relative,
    embeddings,
    attention,
    tensors,
    ignored,
)
FAULTS = _faults_of(*TOPICS)
# Weights are exchanged before a part that holds them is wrapped, and a norm is added before it is
# changed. A later override goes ahead of an earlier one.
_APPLIED = *_faults_of(tensors, wiring), attention.QK_NORM, *_faults_of(rotary, attention), *FAULTS
APPLIED_IN_ORDER = {fault: rank for rank, fault in enumerate(dict.fromkeys(_APPLIED))}

Group = tuple[Fault, Value]  # the fault and the value that one difference has at all its sites


@lru_cache(maxsize=64)
def defaults(config: TransformerConfig) -> dict[Key, Value]:
    """Every fault at every site, set as the config asks."""
    return {(k, site): k.default_at(config, site) for k in FAULTS for site in k.sites(config)}


@lru_cache(maxsize=4)
def all_changes(config: TransformerConfig) -> list[Change]:
    alone = ({fault: value} for fault in FAULTS for value in fault.values(config))
    changes = [*in_each_scope(config, alone)]
    changes += [change for topic in TOPICS for change in topic.combinations(config)]
    return list({frozenset(change.items()): change for change in changes if change}.values())


def changed(config: TransformerConfig, variant: Variant, change: Change) -> Variant:
    """The variant with a change's values, less those that are the config's own."""
    own = defaults(config)
    return {key: value for key, value in {**variant, **change}.items() if value != own[key]}


def without(variant: Variant, keys: Iterable[Key]) -> Variant:
    keys = set(keys)
    return {key: value for key, value in variant.items() if key not in keys}


def groups(variant: Variant) -> dict[Group, Variant]:
    """The variant's values, gathered into what a person would call one difference."""
    found: dict[Group, dict[Key, Value]] = {}
    for (fault, site), value in variant.items():
        label = tensors.how_replaced(variant, fault, site) if fault in tensors.REPLACING else value
        found.setdefault((fault, label), {})[fault, site] = value
    return dict(found)
