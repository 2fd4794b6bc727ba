"""How values flow from a model's token ids through its tensors, in terms that name no framework.

From the recording of one call, what is kept is every use of a tensor on values that depend on
the ids, and which uses feed which. That shows a tensor's job whatever its name is.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from triptych.verify.recording.runs import Run
from triptych.verify.recording.values import Value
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
    def size(self) -> int:
        return math.prod(self.shape)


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
_OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("embedding", "index", "index_select", "gather", "dynamic_slice"), "lookup"),
    **dict.fromkeys(("rsqrt", "sqrt", "std", "linalg_vector_norm"), "root"),
    "mul": "multiply",
    "div": "divide",
}


def read_flow(
    run: Run, sides: Sequence[Stack], tensors: Mapping[str, Tensor], moves: bool
) -> "Flow":
    """`sides` names the inputs. `moves` says that a transposition moves memory, as JAX's does."""
    flow = Flow(run, sides, tensors, moves)
    # A single number is a norm's gain if another is its bias. Any other is a constant of the model.
    numbers = [use for use in flow.uses if use.tensor.path and use.tensor.size == 1]
    in_norms = {
        use.tensor.path
        for gain in numbers
        for bias in numbers
        if (gain.job, bias.job) == ("gain", "added") and bias.operand.nearest == {gain}
        for use in (gain, bias)
    }
    constants = {use.tensor.path for use in numbers} - in_norms
    learned = {path: tensor for path, tensor in tensors.items() if path not in constants}
    return Flow(run, sides, learned, moves) if constants else flow


class Flow:
    def __init__(
        self, run: Run, sides: Sequence[Stack], tensors: Mapping[str, Tensor], moves: bool
    ) -> None:
        self.uses: list[Use] = []
        self.tensors = tensors
        self._values, self._moves = run.values, moves
        self._rows = {(value.parents, value.detail.row) for value in run.values}
        origins: list[Origin] = []
        last: object = None
        for value in run.values:
            # Some operations have several results, and the steps inside a fused one do not count.
            parents = [i for i in value.parents if run.values[i].operation != "step"]
            if value.operation == "step":
                origin = Origin()
            elif value.operation == "weight" and (tensor := tensors.get(value.weight or "")):
                origin = Origin((tensor,))
            elif value.kind == "source":
                origin = Origin(sides=self._sides(value, len(origins), sides))
            elif last == (value.operation, parents, value.detail):
                origin = origins[-1]
            else:
                origin = self._result(value, [origins[i] for i in parents])
            origins.append(origin)
            last = value.operation, parents, value.detail
        self.output = merged(origins[end] for end in run.ends.values())

    def _sides(self, source: Value, index: int, sides: Sequence[Stack]) -> frozenset[Stack]:
        """The inputs come first. Ids that went through NumPy come back as constants."""
        if source.operation == "input":
            return frozenset([sides[index]])
        inputs = zip(sides, self._values, strict=False)
        return frozenset(s for s, x in inputs if x.shape == source.shape and "int" in source.dtype)

    def _result(self, value: Value, operands: list[Origin]) -> Origin:
        name = value.operation
        if value.kind == "product":
            factors = slice(1, 3) if "add" in name else slice(0, 2)
            left, right = (*operands[factors], Origin())[:2]
            side = int(bool(right.tensors))
            out_first = value.detail.sums_last_axis[side] != (left, right)[side].flipped
            product = self._step("product", [left, right], out_first, value.detail.terms)
            del operands[factors]  # which leaves the bias, or the sizes of the groups
            return product if name == "_grouped_mm" else self._step("other", [product, *operands])
        if name.endswith(("layer_norm", "rms_norm")):  # of values, a gain and a bias
            scaled = self._step("multiply", [self._step("root", operands[:1]), *operands[1:2]])
            return self._step("other", [scaled, *operands[2:]])
        if name == "transpose" and self._moves and operands[0].tensors:
            return replace(operands[0], flipped=not operands[0].flipped)
        if (row := value.detail.row) is not None and self._is_stack(value, operands[0]):
            return Origin((operands[0].tensors[0][row],))
        return self._step(_OPERATIONS.get(name, "other"), operands)

    def _is_stack(self, row: Value, whole: Origin) -> bool:
        """A tensor whose every row is taken in turn, as by a scan, holds so many layers."""
        shape = self._values[row.parents[0]].shape
        is_tensor = [tensor.shape for tensor in whole.tensors] == [shape]
        return is_tensor and all((row.parents, i) in self._rows for i in range(shape[0]))

    def _step(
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
        if operation == "lookup" and tensors:
            # A router picks some experts, and positions that skip padding pick relative biases.
            widths = {use.tensor.shape[-1:] for use in self.uses if use.job == "table"}
            if origin.nearest or widths - {tensors[0].shape[-1:]}:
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
