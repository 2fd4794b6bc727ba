"""Correcting a pairing by experiment.

A model's tensors mean whatever its code does with them. If the one that we took for the keys makes
the values, the fault is in our pairing and not in the model.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from triptych.checking.behaviour import change
from triptych.checking.knobs import Variant, coordinates, groups, sublayer_sites
from triptych.checking.modules.adapter import Adapter
from triptych.checking.modules.inventory import PAD_IDS
from triptych.checking.modules.pairing import ROLES
from triptych.checking.modules.slots import transposed
from triptych.checking.preparation import first_call
from triptych.checking.probes import neutral


def pad_ids(adapter: Adapter) -> dict[str, int]:
    """For each stack, an id whose embedding makes no difference to the tokens around it."""
    config, port = adapter.config, replace(adapter.port, repeatable=True)
    ladder = first_call(port, config, 0, echo=False)[0]
    plain, found = replace(ladder.ordinary, ids=ladder.tokens("none")), {}
    for stack in config.stacks:
        size, rows = config.vocab_size(stack), len(plain.real)
        likely = [0, 1, *adapter.subject.hints(PAD_IDS), size - 1, 2, 3, size - 2, *range(4, 12)]
        candidates = [i for i in dict.fromkeys(likely) if 0 <= i < size]
        tables = [name for name in plain.weights if name.endswith("tokens.weight")]
        name = tables[-1 if stack == "decoder" else 0]
        for start in range(0, len(candidates), rows):
            group = np.resize(candidates[start : start + rows], rows)
            others = [i for i in range(min(size, 64)) if i not in group] or [0]
            ids = {
                s: np.resize(others, x.shape) % config.vocab_size(s) for s, x in plain.ids.items()
            }
            ids[stack][:, 1 % config.max_len] = group
            table = plain.weights[name].copy()
            table[group] *= -1
            one, other = (
                port(replace(plain, ids=ids, weights=plain.weights | weights))["output"][:, 2:]
                for weights in ({}, {name: table})
            )
            if config.has_decoder and config.tie_embeddings != "none":
                one, other = np.delete(one, group, axis=2), np.delete(other, group, axis=2)
            unmoved = set(group[(one == other).all(axis=(1, 2))].tolist())
            if len(unmoved) == 1:
                found["src_pad_id" if stack == "encoder" else "tgt_pad_id"] = unmoved.pop()
                break
    return found


def with_values_found(adapter: Adapter, fixed: set[str]) -> Adapter:
    """For each kind of attention, the arrangement under which zero values silence it."""
    ladder = first_call(adapter.port, adapter.config, 0, echo=False)[0]
    kinds: dict[tuple[str, str], list[str]] = {}
    for site in sublayer_sites(adapter.config):
        if site.endswith("attention") and not any(name.startswith(site) for name in fixed):
            kinds.setdefault(coordinates(site)[::2], []).append(site)
    for sites in kinds.values():
        silent, scrambled = dict(ladder.ordinary.weights), {}
        for name, weight in silent.items():
            if name.startswith(tuple(f"{site}.value" for site in sites)):
                silent[name] = neutral(name, weight)
            elif name.startswith(tuple(f"{site}.{role}" for site in sites for role in ROLES[:2])):
                scrambled[name] = np.flip(weight)
        probes = [replace(ladder.ordinary, weights=w) for w in (silent, silent | scrambled)]
        for candidate in _arrangements(adapter, sites):
            port = replace(candidate.port, repeatable=True)
            one, other = (port(probe)["output"] for probe in probes)
            if change(one, other, ladder.ordinary.real) == 0:
                adapter = candidate
                break
    return adapter


def _arrangements(adapter: Adapter, sites: list[str]) -> Iterator[Adapter]:
    packed = any(adapter.slots[f"{sites[0]}.{role}.weight"][0].parts > 1 for role in ROLES)
    for repeats in (1, adapter.config.num_heads, adapter.config.d_model)[: 3 if packed else 1]:
        for order in (ROLES, ("query", "value", "key"), ("value", "key", "query")):
            changes = {
                name: tuple(replace(p, groups=repeats if p.parts > 1 else 1) for p in slot)
                for site in sites
                for role, other in zip(ROLES, order, strict=True)
                for end in ("weight", "bias")
                for name, slot in [
                    (f"{site}.{role}.{end}", adapter.slots.get(f"{site}.{other}.{end}", ()))
                ]
            }
            slots = {name: slot for name, slot in (adapter.slots | changes).items() if slot}
            yield replace(adapter, slots=slots)


def repaired(adapter: Adapter, variant: Variant, fixed: set[str]) -> Adapter:
    """The pairing, with the swaps and transpositions that the search found taken into it."""
    found, slots = groups(variant), adapter.slots
    moved = {name: other for (_, name), other in found.get(("source", "swapped"), {}).items()}
    if set(moved) != set(moved.values()) or fixed & set(moved):
        moved = {}
    changes = {name: slots.get(other, ()) for name, other in moved.items()}
    for _, name in found.get(("transposed", True), {}):
        slot = changes.get(name, slots.get(name, ()))
        if len(slot) == 1 and slot[0].parts == 1 and len(set(slot[0].matrix)) == 1:
            changes[name] = transposed(slot)
    return replace(adapter, slots={name: slot for name, slot in (slots | changes).items() if slot})
