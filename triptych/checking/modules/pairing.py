"""From a model's units, in order of use, to a config and a place for each of our weights."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from triptych.checking.modules.slots import Slot, matrix, part, transposed
from triptych.checking.modules.units import Unit
from triptych.running.batches import Ids
from triptych_specs.config import Stack
from triptych_specs.errors import InputError

ROLES = ("query", "key", "value")
_ROLE_WORDS = {
    "query": {"q", "wq", "query", "queries", "qs", "toqueries"},
    "key": {"k", "wk", "key", "keys", "ks", "tokeys"},
    "value": {"v", "wv", "value", "values", "vs", "tovalues"},
}
_ADVICE = "If it is a standard Transformer, wrap it in a function for triptych.check"


@dataclass
class Block:
    """A sublayer: its maps by our names, and the norms that were used just before it."""

    maps: dict[str, Unit]
    norms_before: list[Unit]

    @property
    def is_attention(self) -> bool:
        return "query" in self.maps


@dataclass
class Pairing:
    slots: dict[str, Slot] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # of the config
    norm_first: bool = False

    def add(self, module: str, unit: Unit) -> None:
        ends = {"weight": unit.weight, "bias": unit.bias}
        self.slots |= {f"{module}.{end}": slot for end, slot in ends.items() if slot}


def pair(units: list[Unit], width: int, ids: dict[Stack, Ids], single: Stack) -> Pairing:
    """`ids` are those of the recorded call. A model with one stack is taken for `single`."""
    last_map = max((i for i, unit in enumerate(units) if unit.kind == "linear"), default=0)
    tied = [unit for unit in units[last_map:] if unit.kind == "table" and unit.ids is None]
    tables = [unit for unit in units[:last_map] if unit.kind == "table"]
    blocks, trailing = _blocks([unit for unit in units if unit.kind != "table"], width)
    heads = [unit for unit in trailing if unit.kind == "linear"] + tied
    if len(heads) > 1 or not blocks or not tables:
        what = f"what {heads[0].name} is for" if len(heads) > 1 else "its tables and layers"
        raise InputError(f"cannot tell {what}: `call` must go from token ids to logits or states")
    stacks = _stacks(blocks, "decoder" if heads else single)

    result = Pairing(fields={"d_model": width, "num_encoder_layers": 0, "num_decoder_layers": 0})
    sites: dict[Stack, list[str]] = {}
    for stack, layers in stacks.items():
        result.fields[f"num_{stack}_layers"] = len(layers)
        for index, layer in enumerate(layers):
            kinds = [*("self_attention", "cross_attention")[: len(layer) - 1], "feed_forward"]
            for kind, block in zip(kinds, layer, strict=True):
                sites.setdefault(stack, []).append(site := f"{stack}.layers.{index}.{kind}")
                for name, unit in block.maps.items():
                    result.add(f"{site}.{name}", unit)
    widths = {block.maps["hidden"].size // width for block in blocks if not block.is_attention}
    if len(widths) > 1:
        raise InputError(f"its feed-forward layers differ in width: {sorted(widths)}")
    result.fields["d_ff"] = widths.pop()
    gaps = [block.norms_before for block in blocks] + [[u for u in trailing if u.kind == "norm"]]
    _pair_norms(result, sites, gaps, units)
    _pair_tables(result, tables, {stack: ids[stack] for stack in stacks}, width)
    if heads:
        _pair_output(result, heads[0], width)
    return result


def _blocks(units: list[Unit], width: int) -> tuple[list[Block], list[Unit]]:
    """Cut the linear maps into sublayers. What follows the last is returned apart."""
    maps = [index for index, unit in enumerate(units) if unit.kind == "linear"]
    runs = np.split(maps, np.flatnonzero(np.diff(maps) > 1) + 1)  # no norm interrupts a run
    blocks: list[Block] = []
    done = 0
    for run in ([int(index) for index in run] for run in runs):
        while run:
            after_attention = bool(blocks) and blocks[-1].is_attention
            found, count = _sublayer([units[index] for index in run], width, after_attention)
            if not found:
                if run[-1] == maps[-1] and len(run) == 1:
                    break
                shapes = ", ".join(str(units[i].weight[0].tensor.shape) for i in run[:4])
                raise InputError(
                    f"the matrices used from {units[run[0]].name} on, of shapes {shapes}, form "
                    f"neither multi-head attention nor a two-matrix feed-forward layer. {_ADVICE}"
                )
            blocks.append(Block(found, units[done : run[0]]))
            done, run = run[count - 1] + 1, run[count:]
    return blocks, units[done:]


def _sublayer(units: list[Unit], width: int, after_attention: bool) -> tuple[dict[str, Unit], int]:
    """The sublayer with which the units begin, and how many of them it takes."""
    packed = [unit.size / width**2 for unit in units]
    for counts in ([1, 1, 1], [3], [1, 2], [2, 1]):
        # With d_ff = 3 d_model the sizes would be [3, 3], so this is no feed-forward layer.
        if packed[: len(counts) + 1] == [*counts, 1]:
            projections = [
                replace(unit, weight=part(unit.weight, i, n), bias=part(unit.bias, i, n))
                for unit, n in zip(map(_reading(width), units), counts, strict=False)
                for i in range(n)
            ]
            roles = _roles(units[: len(counts)], counts)
            found = dict(
                sorted(zip(roles, projections, strict=True), key=lambda x: ROLES.index(x[0]))
            )
            return found | {"output": units[len(counts)]}, len(counts) + 1
    if after_attention and len(units) > 1 and packed[0] == packed[1]:
        hidden = _reading(width)(units[0])
        return {"hidden": hidden, "output": _reading(hidden.size // width)(units[1])}, 2
    return {}, 0


def _reading(d_in: int) -> Any:
    """Turns a bare matrix, whose module does not say which way round it is, to take `d_in`."""

    def turn(unit: Unit) -> Unit:
        piece = unit.weight[0]
        fits = piece.matrix[piece.axes[0]] == d_in
        return unit if fits else replace(unit, weight=transposed(unit.weight))

    return turn


def _roles(units: Sequence[Unit], counts: list[int]) -> Sequence[str]:
    """Query, key and value are used in any order. Names give a guess, which experiments check."""
    if counts == [2, 1]:
        return ("key", "value", "query")
    words = [set(re.split(r"[^a-z]+", unit.name.lower())) for unit in units]
    shared = set.intersection(*words)
    named = [role for own in words for role in ROLES if (own - shared) & _ROLE_WORDS[role]]
    return named if len(units) == 3 and sorted(named) == sorted(ROLES) else ROLES


def _stacks(blocks: list[Block], single: Stack) -> dict[Stack, list[list[Block]]]:
    pattern = "".join("A" if block.is_attention else "F" for block in blocks)
    found = re.fullmatch("((?:AF)+)((?:AAF)*)", pattern)
    if not found:
        order = " ".join("attention" if letter == "A" else "feed-forward" for letter in pattern)
        raise InputError(f"its sublayers do not form Transformer layers: {order}. {_ADVICE}")
    split = len(found[1])
    first = [blocks[start : start + 2] for start in range(0, split, 2)]
    second = [blocks[start : start + 3] for start in range(split, len(blocks), 3)]
    return {"encoder": first, "decoder": second} if second else {single: first}


def _pair_norms(
    result: Pairing, sites: dict[Stack, list[str]], gaps: list[list[Unit]], units: list[Unit]
) -> None:
    """`gaps` holds the norms before each sublayer, and then those after the last."""
    every = [site for stack in sites.values() for site in stack]
    first = every[0]
    # A norm before the first sublayer is that sublayer's if it is kept in the same layer.
    anchors = [result.slots[f"{first}.output.weight"], result.slots[f"{every[1]}.output.weight"]]
    layer = _common_path(*(slot[0].tensor.name for slot in anchors))
    result.norm_first = bool(gaps[0]) and (
        not gaps[-1] or len(gaps[0]) > 1 or gaps[0][-1].name.startswith(layer)
    )
    gaps = [list(gap) for gap in gaps]
    for index, site in enumerate(every):
        gap = gaps[index] if result.norm_first else gaps[index + 1]
        if gap:
            result.add(f"{site}_norm", gap.pop(-1 if result.norm_first else 0))
    stacks = list(sites)
    spare = {0: [f"{stack}.embedding.norm" for stack in stacks], len(every): [f"{stacks[-1]}.norm"]}
    if len(stacks) == 2 and len(gaps[0]) < 2:
        between = ["encoder.norm", "decoder.embedding.norm"]
        middle = gaps[len(sites["encoder"])]
        spare[len(sites["encoder"])] = between[1:] if gaps[0] and len(middle) == 1 else between
    elif len(stacks) == 2:
        spare[len(sites["encoder"])] = ["encoder.norm"]
    for index, gap in enumerate(gaps):
        if len(gap) > len(spare.get(index, [])):
            raise InputError(f"{gap[-1].name} is a norm that has no place in our model. {_ADVICE}")
        for module, unit in zip(spare.get(index, []), gap, strict=False):
            result.add(module, unit)
            result.fields["embedding_norm" if "embedding" in module else "final_norm"] = True


def _common_path(one: str, other: str) -> str:
    parts = zip(one.split("."), other.split("."), strict=False)
    same = next((index for index, (a, b) in enumerate(parts) if a != b), 0)
    return "".join(f"{step}." for step in one.split(".")[:same])


def _pair_tables(result: Pairing, tables: list[Unit], ids: dict[Stack, Ids], width: int) -> None:
    """A table is known by the ids that it was given or, failing that, by its name and its turn."""
    for table in tables:
        role, stacks = _table_role(table, ids)
        free = [s for s in stacks if f"{s}.embedding.{role}.weight" not in result.slots]
        if not free and role == "tokens" and table.ids is None:
            role = "positions"
            free = [s for s in stacks if f"{s}.embedding.{role}.weight" not in result.slots]
        if free and (role != "types" or free[0] == "encoder"):
            result.add(f"{free[0]}.embedding.{role}", table)
        elif not any(table.weight == slot for slot in result.slots.values()):
            raise InputError(f"{table.name} is a table that has no place in our model. {_ADVICE}")

    def rows(name: str) -> int:
        return result.slots[name][0].size // width if name in result.slots else 0

    for stack in ids:
        # One table for both stacks may have been used twice in a row, which counts as once.
        for role in ("tokens", "positions"):
            name, other = f"{stack}.embedding.{role}.weight", f"encoder.embedding.{role}.weight"
            if not rows(name) and rows(other):
                result.slots[name] = result.slots[other]
        if not rows(tokens := f"{stack}.embedding.tokens.weight"):
            raise InputError(f"cannot find the {stack}'s token table. {_ADVICE}")
        result.fields["src_vocab_size" if stack == "encoder" else "tgt_vocab_size"] = rows(tokens)
    if lengths := [n for stack in ids if (n := rows(f"{stack}.embedding.positions.weight"))]:
        result.fields |= {"positions": "learned", "max_len": min(lengths)}
    result.fields["type_vocab_size"] = rows("encoder.embedding.types.weight")


def _table_role(table: Unit, ids: dict[Stack, Ids]) -> tuple[str, list[Stack]]:
    if table.ids is None:
        name = table.name.lower()
        if re.search("type|segment", name):
            return "types", [*ids]
        positional = re.search(r"pos|wpe|\bpe\b", name) or len(table.weight[0].tensor.shape) > 2
        return "positions" if positional else "tokens", [*ids]
    given = sorted(table.ids.flat)
    if stacks := [stack for stack in ids if given == sorted(ids[stack].flat)]:
        return "tokens", stacks
    if len(set(given)) == 1:
        return "types", [*ids]
    return "positions", [s for s in ids if len(set(given)) == ids[s].shape[1]] or [*ids]


def _pair_output(result: Pairing, head: Unit, width: int) -> None:
    tensor, tokens = head.weight[0].tensor, result.slots["decoder.embedding.tokens.weight"]
    if tensor == tokens[0].tensor:
        shared = result.slots.get("encoder.embedding.tokens.weight") == tokens
        result.fields["tie_embeddings"] = "all" if shared else "decoder"
        head = replace(head, weight=())
    elif head.size != tokens[0].size:
        raise InputError(
            f"{tensor.name} has {head.size // width} outputs, but the vocabulary has "
            f"{tokens[0].size // width} tokens: have `call` return the states before that layer"
        )
    elif head.kind == "table":
        head = replace(head, weight=(matrix(tensor, width, out_first=True),))
    result.add("output", _reading(width)(head) if head.weight else head)
