"""From the flow through a model to its tables, sublayers and norms."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from triptych.verify.check.modules.flow import Flow, Tensor, Use
from triptych_specs.config import Stack
from triptych_specs.errors import InputError, first_few

ADVICE = (
    "For a task head, have `call` return the states before it. For a part that cannot be paired, "
    "such as latent attention, sinks or a shared expert, use triptych.diff or triptych.check"
)


@dataclass(frozen=True)
class Part:
    """A linear map, a norm or a table."""

    weight: Tensor
    bias: Tensor | None = None
    out_first: bool = False

    @property
    def size(self) -> int:
        return self.weight.size


@dataclass(eq=False)
class Sublayer:
    """Some maps that read the residual stream, and one that reads only those."""

    inputs: list[Use]
    output: Use
    d_head: int | None  # None for a feed-forward layer
    inner_norms: list[Use]
    router: Use | None = None
    results: set[Use] = field(default_factory=set)  # the uses that feed the residual sum
    norm: Use | None = None
    output_norm: Use | None = None

    @property
    def entry(self) -> list[Use]:
        return [self.router] if self.router else self.inputs


@dataclass
class StackParts:
    layers: list[list[Sublayer]]
    tables: dict[str, Tensor] = field(default_factory=dict)  # tokens, positions, types, relative
    embedding_norm: Use | None = None
    final_norm: Use | None = None
    norm_first: bool = False

    @property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.layers for sublayer in layer]

    @property
    def is_parallel(self) -> bool:
        first, *_, last = self.layers[0]
        return not first.output.reaches(last.entry[0].operand)


class Structure:
    """A single stack is filed under "encoder", whatever it turns out to be.

    `norms_follow` says that the model is meant to have a norm on each sublayer's result.
    """

    def __init__(self, flow: Flow, norms_follow: bool) -> None:
        self.tensors, self._norms_follow = flow.tensors, norms_follow
        self.uses = _live_uses(flow)
        tables = self.of("table")
        if not tables:
            raise InputError(
                "found no table of token embeddings: `call` must run its first argument, from "
                "token ids to logits or states"
            )
        self.width = tables[0].tensor.shape[-1]
        self.biases: dict[Use, Tensor] = {}
        added = [use for use in self.of("added") if not self._is_bias(use)]
        sublayers, loose = self._sublayers()
        sublayers = self._with_experts(sublayers, loose)
        self.head = loose.pop() if loose and loose[-1] in flow.output.nearest else None
        if loose or not sublayers:
            what = self.describe(loose) if loose else "its tables and layers"
            raise InputError(
                f"cannot tell the job of {what}: attention and feed-forward layers each need "
                f"maps that read the states, and one map that reads their result. {ADVICE}"
            )
        self.stacks = _stacks(sublayers)
        self._place_tables([*tables, *added])
        inner = {norm for sublayer in sublayers for norm in sublayer.inner_norms}
        for stack, parts in self.stacks.items():
            norms = [u for u in self.of("gain") if u not in inner and self.stack_of(u) == stack]
            self._place_norms(parts, norms)

    def of(self, job: str) -> list[Use]:
        return [use for use in self.uses if use.job == job]

    def part(self, use: Use) -> Part:
        return Part(use.tensor, self.biases.get(use), use.out_first)

    def stack_of(self, use: Use) -> Stack:
        return "decoder" if "decoder" in self.stacks.keys() & use.operand.sides else "encoder"

    def describe(self, uses: Iterable[Use]) -> str:
        return first_few(dict.fromkeys(f"{use.tensor} {use.tensor.shape}" for use in uses), 4)

    def experts(self, sublayer: Sublayer) -> list[list[Part]]:
        """Each expert's input maps and then its output map, also of those that were not chosen."""
        assert sublayer.router is not None
        count = sublayer.router.tensor.size // self.width
        first = [self.part(use) for use in (*sublayer.inputs, sublayer.output)]
        is_stacked = len(first[-1].weight.shape) > 2

        def sibling(tensor: Tensor, index: int) -> Tensor:
            if is_stacked and len(tensor.shape) > 1 and tensor.shape[0] == count:
                return tensor[index]
            is_listed = re.search(r"experts.\d", tensor.path)
            if tensor.index and not is_listed:  # a loop over a stack
                return replace(tensor, index=(*tensor.index[:-1], index))
            last_number = r"(?<=[._])\d+(?=\.)(?!.*[._]\d+\.)"
            path = re.sub(
                r"(?<=experts.)\d+" if is_listed else last_number, str(index), tensor.path
            )
            if path not in self.tensors or self.tensors[path].shape != tensor.shape:
                raise InputError(f"found no expert {index} beside {tensor}. {ADVICE}")
            return replace(tensor, path=path)

        return [
            [Part(sibling(x.weight, i), x.bias and sibling(x.bias, i), x.out_first) for x in first]
            for i in range(count)
        ]

    def _is_bias(self, added: Use) -> bool:
        """Whether it belongs to the map or the gain before it, to which it is then given."""
        size, before = added.tensor.size, added.operand.nearest
        if any(x.operand.nearest == before and x.reaches(added.operand) for x in self.of("scores")):
            return False
        for use in sorted(before, key=lambda use: -use.index):
            whole = use.tensor.size
            fits = whole == size if use.job == "gain" else use.job == "matrix" and whole % size == 0
            if fits and use not in self.biases:
                self.biases[use] = added.tensor
                return True
        return False

    def _sublayers(self) -> tuple[list[Sublayer], list[Use]]:
        """And the maps that belong to none."""
        readers: dict[Use, None] = {}  # of the residual stream
        sublayers, scores = [], self.of("scores")
        for use in self.of("matrix"):
            nearest = use.operand.nearest
            norms = [x for x in nearest if x.job == "gain" and x.operand.nearest <= readers.keys()]
            sources = nearest.difference(norms).union(*(x.operand.nearest for x in norms))
            if not sources or not sources <= readers.keys():
                readers[use] = None
                continue
            inside = (x.width for x in scores if x.operand.nearest <= use.operand.nearest)
            inputs, norms = (sorted(uses, key=lambda use: use.index) for uses in (sources, norms))
            sublayers.append(Sublayer(inputs, use, next(inside, None), norms, results={use}))
        taken = {use for sublayer in sublayers for use in sublayer.inputs}
        return sublayers, [use for use in readers if use not in taken]

    def _with_experts(self, sublayers: list[Sublayer], loose: list[Use]) -> list[Sublayer]:
        """A loose map beside some feed-forward layers that do not feed each other is a router."""
        for router in list(loose):
            experts = [
                sublayer
                for sublayer in sublayers
                if not sublayer.d_head
                and not sublayer.router
                and sublayer.inputs[0].operand.nearest - {router} == router.operand.nearest
            ]
            if len({re.sub(r"\d+", "", expert.output.tensor.path) for expert in experts}) == 1:
                experts[0].router = router
                experts[0].results = {router, *(expert.output for expert in experts)}
                sublayers = [sublayer for sublayer in sublayers if sublayer not in experts[1:]]
                loose.remove(router)
        return sublayers

    def _place_tables(self, uses: list[Use]) -> None:
        length = 5  # the traced rows are at least this long, so no table of positions is shorter
        for use in uses:
            tensor, tables = use.tensor, self.stacks[self.stack_of(use)].tables
            name = ".".join(tensor.path.split(".")[-2:]).lower()
            is_early = all(before.job == "table" for before in use.operand.nearest)
            if use.job == "added" and not (is_early and use.operand.nearest):
                role = "relative"
            elif re.search("type|segment", name) or tensor.size < length * self.width:
                role = "types" if "tokens" in tables or use.job == "added" else "tokens"
            else:
                is_named = re.search("pos|wpe", name) and "tok" not in name
                are_positions = use.job == "added" or is_named or "tokens" in tables
                role = "positions" if are_positions else "tokens"
            fits = len(tensor.shape) == 2 if role == "relative" else tensor.shape[-1] == self.width
            if not fits or tables.setdefault(role, tensor) != tensor:
                raise InputError(
                    f"cannot tell the job of {self.describe([use])}: it is no bias, and no table "
                    f"of tokens, positions, segments or T5's relative positions. {ADVICE}"
                )
        for stack, parts in self.stacks.items():
            if "tokens" not in parts.tables:
                raise InputError(f"cannot find the {stack}'s table of token embeddings. {ADVICE}")

    def _place_norms(self, parts: StackParts, norms: list[Use]) -> None:
        sublayers = parts.sublayers
        first, last = sublayers[0], sublayers[-1]

        def feeding(sublayer: Sublayer) -> Use | None:
            operands = [use.operand.nearest for use in sublayer.entry]
            return next((norm for norm in norms if {norm} in operands), None)

        def following(sublayer: Sublayer) -> Use | None:
            return next((x for x in norms if x.operand.nearest <= sublayer.results), None)

        # A first norm is a pre-norm if the stream goes round it, or if its layer holds it.
        if before := feeding(first):
            after = [norm for norm in norms if first.output.reaches(norm.operand)]
            layer = _common_path(first.output.tensor.path, sublayers[1].output.tensor.path)
            parts.norm_first = (
                not any(before in norm.operand.nearest for norm in after)
                or not any(last.output.reaches(norm.operand) for norm in norms)
                or bool(layer and before.tensor.path.startswith(layer))
            )
        seconds = [norm for sublayer in sublayers if (norm := following(sublayer))]
        has_seconds = len(seconds) == len(sublayers) and not {*seconds} & {*map(feeding, sublayers)}
        # With no final norm, x + norm(sublayer(x)) is likelier a post-norm with a slip in it.
        are_alone = has_seconds and (
            self._norms_follow or any(seconds[-1].reaches(norm.operand) for norm in norms)
        )
        if parts.norm_first or are_alone:
            for sublayer in sublayers:
                sublayer.norm = feeding(sublayer) if parts.norm_first else None
                sublayer.output_norm = following(sublayer) if has_seconds else None
        else:
            for norm in norms:
                owners = [s for s in sublayers if s.results & norm.operand.nearest]
                if owners and not owners[-1].norm:
                    owners[-1].norm = norm
        taken = {norm for sublayer in sublayers for norm in (sublayer.norm, sublayer.output_norm)}
        for norm in (norm for norm in norms if norm not in taken):
            if norm.reaches(first.output.operand) and not parts.embedding_norm:
                parts.embedding_norm = norm
            elif last.output.reaches(norm.operand) and not parts.final_norm:
                parts.final_norm = norm
            else:
                raise InputError(
                    f"{self.describe([norm])} is a gain that has no place in our model. {ADVICE}"
                )


def _live_uses(flow: Flow) -> list[Use]:
    """Less what never reaches the output, such as a pooler. An ignored encoder is a fault."""
    live = [use for use in flow.uses if use.reaches(flow.output)]
    if flow.output.sides == {"decoder"}:
        return [use for use in flow.uses if use in live or use.operand.sides == {"encoder"}]
    return live


def _stacks(sublayers: list[Sublayer]) -> dict[Stack, StackParts]:
    starts_with_feed_forward = len(sublayers) % 2 == 0 and not sublayers[0].d_head
    if starts_with_feed_forward and not sublayers[0].output.reaches(sublayers[1].output.operand):
        # Parallel sublayers may run in either order.
        sublayers = [sublayers[index ^ 1] for index in range(len(sublayers))]
    pattern = "".join("A" if sublayer.d_head else "F" for sublayer in sublayers)
    found = re.match("((?:AF)+)((?:AAF)*)", pattern)
    if not found or found.end() < len(pattern):
        odd = sublayers[found.end() if found else 0]
        order = first_few(("attention" if x.d_head else "feed-forward" for x in sublayers), 8)
        raise InputError(
            f"from {odd.inputs[0].tensor} on, its sublayers do not form layers of attention and "
            f"then feed-forward. They run as: {order}. {ADVICE}"
        )
    split = len(found[1])
    first = [sublayers[start : start + 2] for start in range(0, split, 2)]
    second = [sublayers[start : start + 3] for start in range(split, len(sublayers), 3)]
    stacks: dict[Stack, StackParts] = {"encoder": StackParts(first), "decoder": StackParts(second)}
    return {stack: parts for stack, parts in stacks.items() if parts.layers}


def _common_path(one: str, other: str) -> str:
    parts = zip(one.split("."), other.split("."), strict=False)
    same = next((index for index, (a, b) in enumerate(parts) if a != b), 0)
    return "".join(f"{step}." for step in one.split(".")[:same])
