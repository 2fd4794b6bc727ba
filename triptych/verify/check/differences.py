"""Cutting a variant into single differences, and finding the config fields that say the same."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from triptych.verify.check import sites
from triptych.verify.check.altered import Altered
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.faults import FAULTS, Group, defaults, groups, ignored, masks, tensors
from triptych.verify.check.faults.fault import Fault, Key, Settings, Variant
from triptych.verify.check.probes import is_blank
from triptych.verify.check.spelling import named_values
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

_MASKS = (masks.PADDING, masks.FUTURE, masks.PAD_ID, masks.JOIN)


@dataclass
class Difference:
    """What becomes one cause."""

    named: dict[Group, Variant]  # each has words of its own
    values: dict[Key, object]  # those, and what follows from them
    settings: Settings = field(default_factory=dict)

    @property
    def fault(self) -> Fault:
        return next(iter(self.named))[0]


def differences(comparison: Comparison, variant: Variant) -> list[Difference]:
    own = _own_values(comparison, variant)
    implied = {key: value for key, value in own.items() if key[0].implied(own, key[1], value)}
    named = groups({key: value for key, value in own.items() if key not in implied})
    left = dict(sorted(named.items(), key=lambda item: FAULTS.index(item[0][0])))
    expresser = _Expresser(comparison, variant)
    found: dict[object, Difference] = {}
    while left:
        group = next(iter(left))
        values = left.pop(group)
        settings, covered = expresser.settle(group, values)
        # One setting can cover several faults: rotary positions take the sinusoids away.
        along = {other: left.pop(other) for other in list(left) if covered >= left[other].keys()}
        # Mistakes of one kind in the same places come from one line of code.
        fault, places = group[0], frozenset(site for _, site in values)
        alone = settings or fault in tensors.ON_TENSORS
        key = group if alone else (fault.cause, fault.deliberate(group[1]), places)
        difference = found.setdefault(key, Difference({}, {}, settings))
        for part, its_values in {group: values, **along}.items():
            difference.named[part] = its_values
            difference.values.update(its_values)
    for (fault, site), value in implied.items():
        for difference in found.values():
            owners = (owner for owner, place in difference.values if place == site)
            if any(owner.cause in fault.implied_by for owner in owners):
                difference.values[fault, site] = value
    return list(found.values())


def _own_values(comparison: Comparison, variant: Variant) -> Variant:
    """Less the masks of an attention that runs across the batch, which is one cause."""
    across = {site for (_, site), value in variant.items() if value == "self only"}
    mixing = across if comparison.port.row_by_row else set()
    return {k: v for k, v in variant.items() if k[1] not in mixing or k[0] not in _MASKS}


class _Expresser:
    """Builds up, one difference at a time, the config that is closest to a variant."""

    def __init__(self, comparison: Comparison, variant: Variant) -> None:
        self.config, self.is_model = comparison.config, comparison.port.is_model
        self.actual = {**defaults(self.config), **variant}
        self.effects = ignored.effects(self.config)
        ordinary = comparison.probes.ordinary
        # A bias that is held at zero cannot show, and neither can a key's without rotation.
        idle = {
            (tensors.SOURCE, name)
            for name, weight in ordinary.weights.items()
            if is_blank(weight) or (name.endswith("key.bias") and not self.config.d_rotary)
        }
        self.relevant = Altered(variant, ordinary).read - idle

    def settle(self, group: Group, values: Variant) -> tuple[Settings, Set[Key]]:
        """The fields that express the values, if any do, and all the keys that those set right."""
        if group[0] is ignored.IGNORED:
            return ignored.usual(group[1]), values.keys()
        if padding := self._pad_settings(group, values):
            return padding, values.keys()
        best: tuple[Settings, Set[Key], TransformerConfig] = {}, set(), self.config
        for settings in self._proposals(group[0], values):
            try:
                config = self.config.replace(**settings)
            except InputError:
                continue
            # A port can apply a norm that has no gain, but not a table that it was never given.
            if set(tensors.TRANSPOSED.sites(config)) - set(tensors.TRANSPOSED.sites(self.config)):
                continue
            old, new = defaults(self.config), defaults(config)
            moved: Set[Key] = {
                key for key in self.relevant if not _same(old.get(key), new.get(key))
            }
            needed = moved | (self.relevant & values.keys())
            fits = all(_same(new.get(key), self.actual[key]) for key in needed)
            if fits and len(moved) > len(best[1]):
                best = settings, moved, config
        settings, moved, config = best
        settings = {k: v for k, v in settings.items() if v != getattr(self.config, k)}
        self.config = config
        return settings, moved | (self.actual.keys() - self.relevant) if moved else moved

    def _proposals(self, fault: Fault, values: Variant) -> Iterator[Settings]:
        value = next(iter(values.values()))
        if fault.settings:
            by_site = {site: x for (its, site), x in self.actual.items() if its is fault}
            yield from fault.settings(self.config, value, by_site)
        elif fault.field:
            yield from ({fault.field: x} for x in named_values(fault.field) or [value])
        yield from (ignored.usual([x]) for x, keys in self.effects.items() if values.keys() & keys)

    def _pad_settings(self, group: Group, values: Variant) -> Settings:
        """A built model was never told a pad id, so any is right. A target needs none."""
        fault, value = group
        stacks = sorted({site.key_stack for _, site in values})
        if group == (masks.PADDING, "none"):
            # With no mask on the source, ordinary batches would come out wrong.
            is_whole = {site for _, site in values} == set(masks.causal(self.config))
            return {"tgt_pad_id": None} if is_whole else {}
        every = {site for site in sites.attentions(self.config) if site.key_stack in stacks}
        if (
            fault is masks.PAD_ID
            and self.is_model
            and value != "other"
            and len(values) == len(every)
        ):
            return {"src_pad_id" if s == "encoder" else "tgt_pad_id": value for s in stacks}
        return {}


def _same(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9)
    return bool(one == other)
