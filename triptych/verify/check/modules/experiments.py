"""Settling by experiment what a model's tensors leave open.

A tensor means whatever the code does with it. If the one that we took for the keys makes the
values, the fault is in our pairing and not in the model.
"""

import contextlib
from collections.abc import Iterable, Set
from dataclasses import replace

import numpy as np

from triptych.verify.check.behaviour import change
from triptych.verify.check.diagnosis import first_call
from triptych.verify.check.faults import groups, tensors, without
from triptych.verify.check.faults.fault import Settings, Variant
from triptych.verify.check.modules.adapter import Adapter
from triptych.verify.check.modules.pairing import Pairing
from triptych.verify.check.modules.placement import transposed
from triptych.verify.check.probes import Probe, make_tokens, neutral, token_rows, with_tokens
from triptych.verify.check.sites import Site
from triptych_specs.weights import Weights

SAME = 1e-4  # a relative change that rounding can make


class Experiments:
    def __init__(self, adapter: Adapter) -> None:
        self.probes = first_call(adapter.port, adapter.config, 0)[0]
        self.plain = replace(self.probes.ordinary, ids=self.probes.tokens("none"), whole=False)

    def output(self, adapter: Adapter, probe: Probe) -> np.ndarray:
        calm = next(iter(adapter.port.ways_to_stop_dropout.values()), contextlib.nullcontext)
        port = replace(adapter.port, repeatable=True, mode=calm)
        return port.output(replace(probe, weights=adapter.constrain(probe.weights)))

    def is_causal(self, adapter: Adapter) -> bool:
        """Whether a token moves later positions, and leaves earlier ones as they are."""
        stack, plain = adapter.config.stacks[-1], self.plain
        ids = plain.ids[stack].copy()
        after = np.arange(ids.shape[1]) - ids.shape[1] // 2
        ids[:, after == 0] = (ids[:, after == 0] + 1) % adapter.config.vocab_size(stack)
        altered = replace(plain, ids=plain.ids | {stack: ids})
        one, other = self.output(adapter, plain), self.output(adapter, altered)
        earlier, later = (change(one, other, plain.real & side) for side in (after < 0, after > 0))
        return earlier < SAME < later

    def pad_ids(self, adapter: Adapter, hinted: Iterable[int]) -> Settings:
        """For each stack, an id that does not act as another id with the same embedding does."""
        config, found = adapter.config, {}
        for stack in config.stacks:
            size, (rows, length) = config.vocab_size(stack), self.plain.ids[stack].shape
            likely = [0, 1, *hinted, size - 1, 2, 3, size - 2, *range(4, 12)]
            candidates = [i for i in dict.fromkeys(likely) if 0 <= i < size]
            for start in range(0, len(candidates), rows):
                group = np.resize(candidates[start : start + rows], rows)
                stand_in = next((i for i in (13, 5, 6, 7, 2, 1) if i < size and i not in group), 0)
                twins = token_rows(self.plain, stack, np.array(stand_in))
                probe = replace(self.plain, weights=with_tokens(self.plain, stack, group, twins))
                outputs = []
                for column in (group, stand_in):
                    ids = make_tokens(config, self.probes.sizes, "none")
                    ids[stack][:, 1 % length] = column
                    outputs.append(self.output(adapter, replace(probe, ids=ids)))
                largest = np.abs(outputs[1][np.isfinite(outputs[1])]).max(initial=0)
                same = np.isclose(outputs[0], outputs[1], 0, SAME * largest, equal_nan=True)
                if len(special := set(group[~same.all(axis=(1, 2))].tolist())) == 1:
                    found["src_pad_id" if stack == "encoder" else "tgt_pad_id"] = special.pop()
                    break
        return found

    def laid_out(self, adapter: Adapter, pairing: Pairing, fixed: Set[str]) -> Adapter:
        """For each kind of sublayer, the first layout that passes its test."""
        kinds: dict[tuple[object, ...], list[Site]] = {}
        for site, options in pairing.layouts.items():
            if len(options) > 1 and not any(name.startswith(f"{site}.") for name in fixed):
                kinds.setdefault((site.stack, site.role.partition(".")[0], *options), []).append(
                    site
                )
        for sites in kinds.values():
            alike = (_without_values if sites[0].is_attention else _with_up_scaled)(
                self.plain.weights, sites
            )
            for layout in pairing.layouts[sites[0]]:
                roles = tuple(f"{site}.{role}." for site in sites for role in layout.order)
                changes = {name: () for name in adapter.placements if name.startswith(roles)}
                found = {n: x for site in sites for n, x in pairing.layouts[site][layout].items()}
                candidate = adapter.with_placements(changes | found)
                one, other = (self.output(candidate, replace(self.plain, weights=w)) for w in alike)
                if change(one, other, self.plain.real) < SAME:
                    adapter = candidate
                    break
        return adapter


def _without_values(weights: Weights, sites: list[Site]) -> tuple[Weights, Weights]:
    """With zero values, queries and keys make no difference."""
    values, scores = (
        tuple(f"{s}.{role}." for s in sites for role in roles)
        for roles in (["value"], ["query", "key"])
    )
    silent = weights | {n: neutral(n, w) for n, w in weights.items() if n.startswith(values)}
    return silent, silent | {n: np.flip(w) for n, w in weights.items() if n.startswith(scores)}


def _with_up_scaled(weights: Weights, sites: list[Site]) -> tuple[Weights, Weights]:
    """A gated layer is linear in its up projection, so the output map can undo a factor on that."""
    up, down = (tuple(f"{site}.{end}" for site in sites) for end in ("hidden.", "output.weight"))
    scaled = {
        n: w * (-2 if n.startswith(up) else -0.5)
        for n, w in weights.items()
        if n.startswith(up + down)
    }
    return weights, weights | scaled


def repaired(adapter: Adapter, variant: Variant, fixed: Set[str]) -> tuple[Adapter, Variant]:
    """With the swaps and transpositions that the search found moved into the pairing."""
    found, placements = groups(variant), adapter.placements
    swaps = found.get((tensors.SOURCE, "swapped"), {})
    moved = {name: other for (_, name), other in swaps.items()}
    if set(moved) != set(moved.values()) or fixed & set(moved):
        moved, swaps = {}, {}
    changes = {str(name): placements.get(other, ()) for name, other in moved.items()}
    settled = [*swaps]
    for fault, name in found.get((tensors.TRANSPOSED, True), {}):
        if (place := changes.get(name, placements.get(name))) and (turned := transposed(place)):
            changes[name] = turned
            settled.append((fault, name))
    return adapter.with_placements(changes), without(variant, settled)
