"""How values flow from a model's token ids through its tensors, in terms that name no framework.

A tracer reports each operation of one call. What is kept is every use of a tensor on values that
depend on the ids, and which uses feed which. That shows a tensor's job whatever its name is.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from triptych_specs.config import Stack

Operation = Literal["lookup", "product", "multiply", "divide", "root", "other"]
# The last two involve no tensor: a product of two computed values, and the root in any norm.
Job = Literal["table", "matrix", "gain", "added", "scores", "root"]


@dataclass(frozen=True)
class Tensor:
    """One of the model's arrays, or one slice of an array that stacks several layers or experts."""

    path: str
    shape: tuple[int, ...]
    index: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.path + "".join(f"[{i}]" for i in self.index)

    def __getitem__(self, index: int) -> "Tensor":
        return Tensor(self.path, self.shape[1:], (*self.index, index))

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if size > 1)


@dataclass(frozen=True)
class Origin:
    """What a value was computed from."""

    tensors: tuple[Tensor, ...] = ()  # if it does not depend on the ids
    flipped: bool = False  # those tensors are transposed
    sides: frozenset[Stack] = frozenset()  # the ids that it depends on
    nearest: frozenset["Use"] = frozenset()  # tables, matrices and gains with none in between
    ancestors: int = 0  # a bit for each use


@dataclass(frozen=True, eq=False, repr=False)
class Use:
    index: int
    job: Job
    tensor: Tensor
    operand: Origin  # of the values that it was applied to
    out_first: bool = False  # a matrix's last axis is its input
    width: int = 0  # of the scores' dot products

    def reaches(self, origin: Origin) -> bool:
        return bool(origin.ancestors >> self.index & 1)


_NO_TENSOR = Tensor("", ())
_JOBS: dict[Operation, Job] = {"lookup": "table", "product": "matrix", "multiply": "gain"}


class Flow:
    def __init__(self) -> None:
        self.uses: list[Use] = []
        self.output = Origin()

    def step(
        self,
        operation: Operation,
        operands: Sequence[Origin],
        out_first: bool = False,
        width: int = 0,
    ) -> Origin:
        """The origin of an operation's result."""
        tensors = tuple(dict.fromkeys(tensor for operand in operands for tensor in operand.tensors))
        computed = [operand for operand in operands if operand.sides]
        if not computed:
            return Origin(tensors, any(operand.flipped for operand in operands))
        origin = merged(computed)
        if operation == "lookup" and tensors and origin.nearest:  # a router picks some experts
            return Origin(tensors)
        if operation in ("multiply", "divide"):
            # A norm may apply its gain before its root, or to its root. Nothing goes round it.
            gains = [
                x for x in computed if len(x.nearest) == 1 and min(x.nearest, key=id).job == "gain"
            ]
            for gain in gains:
                if origin.nearest == gain.nearest | min(gain.nearest, key=id).operand.nearest:
                    origin = replace(origin, nearest=gain.nearest)
        if operation == "product" and sum(bool(operand.nearest) for operand in computed) == 2:
            return self._used("scores", [_NO_TENSOR], origin, width=width)
        if operation == "root":
            return self._used("root", [_NO_TENSOR], origin)
        is_one_hot = operation == "product" and not origin.nearest
        job = "table" if is_one_hot else _JOBS.get(operation, "added")
        return self._used(job, tensors, origin, out_first) if tensors else origin

    def _used(
        self,
        job: Job,
        tensors: Iterable[Tensor],
        operand: Origin,
        out_first: bool = False,
        width: int = 0,
    ) -> Origin:
        first = len(self.uses)
        uses = [Use(first + i, job, x, operand, out_first, width) for i, x in enumerate(tensors)]
        self.uses += uses
        nearest = frozenset(uses) if job in _JOBS.values() else operand.nearest
        ancestors = operand.ancestors | sum(1 << use.index for use in uses)
        return Origin(sides=operand.sides, nearest=nearest, ancestors=ancestors)


def merged(origins: Iterable[Origin]) -> Origin:
    result = Origin()
    for origin in origins:
        result = Origin(
            sides=result.sides | origin.sides,
            nearest=result.nearest | origin.nearest,
            ancestors=result.ancestors | origin.ancestors,
        )
    return result
