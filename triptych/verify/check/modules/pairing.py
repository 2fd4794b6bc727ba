"""From a model's structure to the config that its tensors show, and a place for each weight."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import NamedTuple

from triptych.verify.check.faults.fault import Settings
from triptych.verify.check.modules.flow import Tensor, Use
from triptych.verify.check.modules.placement import Piece, Placement, matrix
from triptych.verify.check.modules.structure import ADVICE, Part, StackParts, Structure, Sublayer
from triptych.verify.check.sites import STACKS, Site, relative_table
from triptych_specs.config import Stack
from triptych_specs.errors import InputError

_ROLE_WORDS = {
    "query": {"q", "wq", "query", "queries", "qs", "toqueries"},
    "key": {"k", "wk", "key", "keys", "ks", "tokeys"},
    "value": {"v", "wv", "value", "values", "vs", "tovalues"},
    "gate": {"gate", "w1"},
    "hidden": {"up", "w3"},
}

Maps = list[list[Part]]  # each is one map, or one for each head
Placements = dict[str, Placement]


class Layout(NamedTuple):
    """What a sublayer's input maps make, in the order of their use and of their columns."""

    order: tuple[str, ...]
    groups: int = 1


class Pairing:
    """`layouts` has the options for each sublayer or expert, likeliest first."""

    def __init__(self, structure: Structure, single: Stack, num_heads: int | None) -> None:
        self.structure, self.width, self.num_heads = structure, structure.width, num_heads
        self.placements: Placements = {}
        self.layouts: dict[Site, dict[Layout, Placements]] = {}
        self.named_gates: set[Site] = set()  # whose names say which map is the gate
        self.shared_by_heads: list[Site] = []  # whose heads all go through one small matrix
        self.fields: Settings = {
            "d_model": self.width,
            "num_encoder_layers": 0,
            "num_decoder_layers": 0,
        }
        stacks = structure.stacks
        self.stacks = stacks if len(stacks) == 2 else {single: stacks["encoder"]}
        for stack, parts in self.stacks.items():
            self._stack(stack, parts)
        self._tables()
        self._output()
        self._biases()

    def _set(self, field: str, value: object, where: Tensor) -> None:
        if self.fields.setdefault(field, value) != value:
            raise InputError(
                f"its layers differ in {field}: {where} shows {value}, and an earlier one "
                f"{self.fields[field]}. {ADVICE}"
            )

    def _stack(self, stack: Stack, parts: StackParts) -> None:
        self.fields[f"num_{stack}_layers"] = len(parts.layers)
        for index, layer in enumerate(parts.layers):
            roles = [*("self_attention", "cross_attention")[: len(layer) - 1], "feed_forward"]
            for role, sublayer in zip(roles, layer, strict=True):
                site = STACKS[stack] + f".layers.{index}.{role}"
                (self._attention if sublayer.d_head else self._feed_forward)(site, sublayer)
                self._norm(site + "_norm", sublayer.norm)
                self._norm(site + "_output_norm", sublayer.output_norm)
        self._norm(STACKS[stack] + ".embedding.norm", parts.embedding_norm)
        self._norm(STACKS[stack] + ".norm", parts.final_norm)
        has = {
            "embedding_norm": parts.embedding_norm,
            "final_norm": parts.final_norm,
            "sandwich_norm": parts.norm_first and parts.sublayers[0].output_norm,
            "norm_after_sublayer": not parts.norm_first and parts.sublayers[0].output_norm,
            "parallel_sublayers": parts.is_parallel,
        }
        self.fields |= {field: True for field, found in has.items() if found}
        routed = "".join("e" if layer[-1].router else "d" for layer in parts.layers)
        if len(set(routed)) > 1 and len(routed) >= len(self.fields.get("expert_pattern", "")):
            periods = (routed[:n] for n in range(1, len(routed) + 1))
            self.fields["expert_pattern"] = next(
                p for p in periods if (p * len(routed)).startswith(routed)
            )

    def _norm(self, site: Site, use: Use | None, widths: Sequence[int] = ()) -> None:
        if use is None:
            return
        part = self.structure.part(use)
        # One number may serve all features, but without a bias it is likelier to be something else.
        if part.size not in (widths or (self.width,)) and not (part.size == 1 and part.bias):
            raise InputError(
                f"{self.structure.describe([use])} multiplies the states, but is no norm's "
                f"gain. {ADVICE}"
            )
        self.placements[site + ".weight"] = (Piece(part.weight),)
        self.placements |= {site + ".bias": (Piece(part.bias),)} if part.bias else {}

    def _attention(self, site: Site, sublayer: Sublayer) -> None:
        assert sublayer.d_head is not None
        output, where = self.structure.part(sublayer.output), sublayer.output.tensor
        maps = _by_family([self.structure.part(use) for use in sublayer.inputs])
        inner, inputs = output.size // self.width, sum(x.size for parts in maps for x in parts)
        heads = self.num_heads or max(inner // sublayer.d_head, 1)
        self._set("num_heads", heads, where)
        self._set("head_size", None if inner == self.width else inner // heads, where)
        width, d_head = self.width, inner // heads
        if inputs == 3 * d_head**2 < 3 * width**2:
            self.shared_by_heads.append(site)
            width = inner = d_head
        shared = (inputs // width - inner) // 2
        kv_heads = shared // max(d_head, 1)
        self._set("num_kv_heads", None if shared == inner else max(kv_heads, 1), where)
        sizes = {"query": inner, "key": shared, "value": shared}
        repeats = (1, kv_heads, inner) if width == self.width else (1,)
        self._linear_maps(site, maps, output, sizes, repeats, width)
        norms = sublayer.inner_norms
        if norms and (len(norms) != 2 or site in self.shared_by_heads):
            raise InputError(
                f"{self.structure.describe(norms)} inside attention is no QK-norm. {ADVICE}"
            )
        if norms:
            self.fields["qk_norm"] = True
            self.fields["qk_norm_across_heads"] = max(x.tensor.size for x in norms) > d_head
            is_turned = _named_roles([str(norm.tensor) for norm in norms]) == ["key", "query"]
            for role, norm in zip(("query", "key"), norms[:: -1 if is_turned else 1], strict=True):
                self._norm(site + f".{role}_norm", norm, (d_head, sizes[role]))

    def _feed_forward(self, site: Site, sublayer: Sublayer) -> None:
        if sublayer.inner_norms:
            norms = self.structure.describe(sublayer.inner_norms)
            raise InputError(
                f"{norms} is a norm between two linear maps, which our model lacks. {ADVICE}"
            )
        if sublayer.router is None:
            uses = (*sublayer.inputs, sublayer.output)
            self._dense(site, [self.structure.part(use) for use in uses], "d_ff")
            return
        experts, router = self.structure.experts(sublayer), self.structure.part(sublayer.router)
        self._set("num_experts", len(experts), router.weight)
        self.placements |= self._linear(site + ".router", [router], self.width)
        for index, parts in enumerate(experts):
            self._dense(site + f".experts.{index}", parts, "d_expert")

    def _dense(self, site: Site, parts: list[Part], field: str) -> None:
        *inputs, output = parts
        inner = output.size // self.width
        is_gated = sum(part.size for part in inputs) == 2 * output.size
        self._set(field, inner, output.weight)
        self._set("gated_feed_forward", is_gated, output.weight)
        sizes = dict.fromkeys(("gate", "hidden")[not is_gated :], inner)
        self._linear_maps(site, [[part] for part in inputs], output, sizes, (1, inner), self.width)
        modules = [part.weight.path.rpartition(".")[0].split(".")[-1] for part in inputs]
        if len(modules) > 1 and sum("gate" in name for name in modules) == 1:
            self.named_gates.add(site)

    def _linear_maps(
        self,
        site: Site,
        maps: Maps,
        output: Part,
        sizes: Mapping[str, int],
        repeats: Sequence[int],
        width: int,
    ) -> None:
        named = _named_roles([str(parts[0].weight) for parts in maps])
        orders = sorted(permutations(sizes), key=lambda order: list(order) != named)
        if [len(parts) for parts in maps] == [1, 1] and maps[0][0].size > maps[1][0].size:
            orders.sort(key=lambda order: order != ("key", "value", "query"))
        counts = dict.fromkeys(repeats if len(maps) < len(sizes) else (1,))
        layouts = (Layout(order, groups) for groups in counts for order in orders)
        options = {x: y for x in layouts if (y := self._laid_out(site, maps, sizes, x, width))}
        last = self._linear(site + ".output", [output], self.width, is_output=True)
        if not options or not last:
            tensors = [*(parts[0].weight for parts in maps), output.weight]
            shapes = ", ".join(f"{tensor} {tensor.shape}" for tensor in tensors)
            kind = "attention" if site.is_attention else "a feed-forward layer"
            raise InputError(
                f"{shapes} run as {kind} of width {self.width}, but their shapes do not fit "
                f"one. {ADVICE}"
            )
        self.layouts[site] = options
        self.placements |= next(iter(options.values())) | last

    def _laid_out(
        self, site: Site, maps: Maps, sizes: Mapping[str, int], layout: Layout, width: int
    ) -> Placements | None:
        """The placements, if each map holds a whole number of the roles."""
        roles, placements = list(layout.order), {}
        for parts in maps:
            held: list[str] = []
            columns = sum(part.size for part in parts) / width
            while roles and sum(sizes[role] for role in held) < columns:
                held.append(roles.pop(0))
            shares = tuple(sizes[role] for role in held)
            if (
                sum(shares) != columns
                or not held
                or any(x < 1 or x % layout.groups for x in shares)
            ):
                return None
            for index, role in enumerate(held):
                if not (whole := self._linear(site + f".{role}", parts, width)):
                    return None
                packed = partial(replace, shares=shares, part=index, groups=layout.groups)
                for name, pieces in whole.items():
                    placements[name] = tuple(map(packed, pieces)) if len(held) > 1 else pieces
        return None if roles else placements

    def _linear(
        self, site: Site, parts: list[Part], width: int, is_output: bool = False
    ) -> Placements:
        """Nothing if a matrix has no axis of that width."""
        matrices = tuple(
            filter(None, (matrix(x.weight, width, x.out_first, is_output) for x in parts))
        )
        if len(matrices) < len(parts):
            return {}
        biases = tuple(Piece(part.bias) for part in parts if part.bias)
        return {site + ".weight": matrices} | ({site + ".bias": biases} if biases else {})

    def _tables(self) -> None:
        heads, lengths = self.fields["num_heads"], list[int]()
        for stack, parts in self.stacks.items():
            for role, tensor in parts.tables.items():
                embedding = STACKS[stack] + f".embedding.{role}.weight"
                name = relative_table(stack) if role == "relative" else embedding
                self.placements[name] = (Piece(tensor, len(tensor.shape) - 1, is_transposed=True),)
                rows = math.prod(tensor.shape[:-1])
                if role == "tokens":
                    self.fields["src_vocab_size" if stack == "encoder" else "tgt_vocab_size"] = rows
                elif role == "positions":
                    lengths.append(rows)
                elif role == "relative" and tensor.shape[1] == heads and not lengths:
                    self.fields |= {"positions": "relative", "relative_buckets": rows}
                    self.fields["relative_max_distance"] = max(128, rows)
                elif role == "types" and stack == "encoder":
                    self.fields["type_vocab_size"] = rows
                else:
                    raise InputError(
                        f"{tensor} {tensor.shape} is a table that our {stack} has no place "
                        f"for. {ADVICE}"
                    )
        if lengths:
            self.fields |= {"positions": "learned", "max_len": min(lengths)}
        tokens = [parts.tables["tokens"] for parts in self.stacks.values()]
        if len(tokens) == 2 and tokens[0] == tokens[1]:
            self.fields["tie_embeddings"] = "inputs"

    def _output(self) -> None:
        if self.structure.head is None:
            return
        head = self.structure.part(self.structure.head)
        tokens = self.stacks["decoder"].tables["tokens"]
        self.placements |= (found := self._linear(Site("output"), [head], self.width))
        if head.weight == tokens:
            self.fields["tie_embeddings"] = "all" if "tie_embeddings" in self.fields else "decoder"
        elif not found or head.size != tokens.size:
            raise InputError(
                f"{head.weight} has {head.size // self.width} outputs, but the vocabulary has "
                f"{tokens.shape[0]} tokens: have `call` return the states before that layer"
            )

    def _biases(self) -> None:
        def has(pattern: str) -> bool:
            return any(re.search(pattern, name) for name in self.placements)

        fields = self.fields
        fields["attention_bias"] = has(r"(query|key|value)\.bias")
        if has(r"attention\.output\.bias") != fields["attention_bias"]:
            fields["attention_output_bias"] = not fields["attention_bias"]
        fields["feed_forward_bias"] = has(r"(gate|hidden|feed_forward.*\.output)\.bias")
        fields["output_bias"] = "output.bias" in self.placements or "decoder" not in self.stacks
        fields["router_bias"] = has(r"router\.bias")
        fields["norm_bias"] = has(r"norm\.bias") or not has(r"norm\.weight")
        if (d_expert := fields.get("d_expert")) and fields.setdefault("d_ff", d_expert) == d_expert:
            del fields["d_expert"]


def _by_family(parts: list[Part]) -> Maps:
    """Models that keep a list of heads have many narrow maps, whose names differ in one number."""
    parts = list({part.weight: part for part in parts}.values())
    numbers = [re.findall(r"\d+", str(part.weight)) for part in parts]
    if len(parts) <= 3:
        return [[part] for part in parts]
    counts = [len(set(column)) for column in zip(*numbers, strict=False)]
    varying = counts.index(max(counts)) if counts else 0
    families: dict[tuple[str, ...], list[Part]] = {}
    for part, own in zip(parts, numbers, strict=True):
        family = (re.sub(r"\d+", "", str(part.weight)), *own[:varying], *own[varying + 1 :])
        families.setdefault(family, []).append(part)
    return list(families.values())


def _named_roles(names: Sequence[str]) -> list[str]:
    """The roles that the names suggest, which experiments then check."""
    words = [set(re.split(r"[^a-z0-9]+", name.lower())) for name in names]
    shared = set.intersection(*words)
    return [role for own in words for role, known in _ROLE_WORDS.items() if (own - shared) & known]


def gainless_norms(structure: Structure) -> Iterator[str]:
    """The fields to switch on for norms that learn nothing, and so show only as roots."""
    if structure.of("gain"):
        return
    roots, parts = structure.of("root"), structure.stacks["encoder"]
    first, last = parts.sublayers[0], parts.sublayers[-1]
    before = sum(root.reaches(first.inputs[0].operand) for root in roots)
    yield from ("norm_first", "embedding_norm")[:before]
    if before and any(last.output.reaches(root.operand) for root in roots):
        yield "final_norm"
    if any(root.operand.nearest <= {*first.inputs} for root in roots):
        yield "qk_norm"
