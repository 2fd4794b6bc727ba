"""From the tensors that a model uses, in order, to its tables, linear maps and norms."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from triptych.checking.modules.inventory import Tensor, Use
from triptych.checking.modules.slots import Piece, Slot, matrix, vector
from triptych.running.batches import Ids
from triptych_specs.errors import InputError

_GAIN = re.compile(r"weight|scale|gamma|gain|alpha|^[agw](_?\d+)?$|_[gw]$", re.IGNORECASE)
_BIAS = re.compile(r"bias|beta|shift|offset|^b(?![a-z]{2})|_b$", re.IGNORECASE)
_TABLE = re.compile(r"emb|pos|tok|wte|wpe|^pe$|table|w_e$", re.IGNORECASE)


@dataclass
class Unit:
    kind: str  # "table", "linear" or "norm"
    weight: Slot
    bias: Slot = ()
    ids: Ids | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return (self.weight or self.bias)[0].tensor.name

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.weight)


def dims(tensor: Tensor) -> tuple[int, ...]:
    return tuple(size for size in tensor.shape if size > 1)


def model_width(tensors: Sequence[Tensor]) -> int:
    """A token table comes first. Failing that, the width is the commonest size of an axis."""
    tables = [tensor for tensor in tensors if tensor.kind == "table"]
    if tables:
        return tables[0].shape[-1]
    return Counter(size for tensor in tensors for size in dims(tensor)).most_common(1)[0][0]


def find_units(tensors: Mapping[str, Tensor], uses: Sequence[Use], width: int) -> list[Unit]:
    """A unit that is used again later, such as a tied table, is listed again."""
    units: list[Unit] = []
    for use in uses:
        tensor, last = tensors[use.name], units[-1] if units else None
        if last and any(piece.tensor == tensor for piece in last.weight + last.bias):
            looked_up_again = use.ids is not None and last.ids is not None
            if not (looked_up_again and use.ids.shape != last.ids.shape):  # type: ignore[union-attr]
                last.ids = use.ids if last.ids is None else last.ids
                continue
        leaf = tensor.name.rpartition(".")[2]
        if (len(dims(tensor)) <= 1 and tensor.kind != "table") or _is_head_bias(tensor, width):
            _add_vector(units, tensor, leaf, width, _is_scalar_norm(tensor, tensors))
        elif _is_table(tensor, use, leaf, units):
            units.append(Unit("table", (matrix(tensor, _rows(tensor, width), False),), ids=use.ids))
        else:
            units.append(Unit("linear", (_kernel(tensor, width),)))
    return _join_heads(units, width)


def _rows(tensor: Tensor, width: int) -> int:
    if tensor.shape[-1] != width:
        raise InputError(
            f"{tensor.name} has shape {tensor.shape}, but the model's width is {width}"
        )
    return math.prod(tensor.shape) // width


def _is_head_bias(tensor: Tensor, width: int) -> bool:
    """Such as Flax's, of shape (heads, d_head)."""
    named = _BIAS.search(tensor.name.rpartition(".")[2])
    return bool(named) and math.prod(tensor.shape) in (width, 2 * width, 3 * width)


def _is_scalar_norm(tensor: Tensor, tensors: Mapping[str, Tensor]) -> bool:
    """Whether its module holds a gain and a bias of one number each. A lone one may be anything."""
    owner = tensor.name.rpartition(".")[0]
    own = [other for name, other in tensors.items() if name.rpartition(".")[0] == owner]
    return len(own) == 2 and not any(map(dims, own))


def _is_table(tensor: Tensor, use: Use, leaf: str, units: list[Unit]) -> bool:
    if tensor.kind == "table" or use.ids is not None:
        return True
    if any(unit.kind == "table" and unit.name == tensor.name for unit in units):
        return True
    named = _TABLE.search(leaf) and not tensor.kind and "unemb" not in leaf
    return bool(named) or not units


def _kernel(tensor: Tensor, width: int) -> Piece:
    """A matrix, with any axes for heads merged."""
    shape, size = dims(tensor), math.prod(tensor.shape)
    if size % width or (len(shape) == 2 and width not in shape):
        raise InputError(
            f"{tensor.name} has shape {tensor.shape}, which has no place in a Transformer "
            f"of width {width}"
        )
    if len(shape) == 3 and shape[1] == width:  # (heads, d_model, d_head)
        return Piece(tensor, shape, (1, 0, 2))
    if len(shape) > 2:
        return matrix(tensor, width if shape[0] == width else size // width, False)
    out_first = tensor.kind == "out_first"
    return matrix(tensor, shape[out_first], out_first)


def _add_vector(units: list[Unit], tensor: Tensor, leaf: str, width: int, scalar: bool) -> None:
    """A bias joins the unit that waits for it. Any other vector is a norm's."""
    piece, owner = vector(tensor), tensor.name.rpartition(".")[0]
    is_bias, is_gain = bool(_BIAS.search(leaf)), bool(_GAIN.search(leaf))
    is_gain, last = is_gain and not is_bias, units[-1] if units else None
    if last and last.kind == "norm" and not last.weight and not is_bias:
        last.weight = (piece,)
        return
    if not is_gain:
        # Three projections may be applied before their three biases.
        recent = [unit for unit in units[-3:] if not unit.bias and unit.kind != "table"]
        own = [unit for unit in recent if unit.name.rpartition(".")[0] == owner]
        own = [
            u
            for u in own
            if piece.size in (u.weight[0].matrix if u.weight else ())
            or u.size == piece.size * width
        ]
        if own:
            own[-1 if own[-1] is last else 0].bias = (piece,)
            return
        if last and not last.bias and last.kind != "norm" and piece.size * width == last.size:
            last.bias = (piece,)  # the output's bias often stands apart from a tied table
            return
    if piece.size != width and not scalar:
        raise InputError(
            f"{tensor.name} has shape {tensor.shape}, and is neither a bias nor a norm's"
        )
    units.append(Unit("norm", (), (piece,)) if is_bias else Unit("norm", (piece,)))


def _join_heads(units: list[Unit], width: int) -> list[Unit]:
    """Make one unit of the narrow maps that a model keeps for each head, in a list."""
    joined: list[Unit] = []
    growing: dict[str, Unit] = {}
    for unit in units:
        family = re.sub(r"\d+(?=\D*$)", "#", unit.name)
        narrow = unit.kind == "linear" and unit.size < width * width and "#" in family
        if not narrow:
            growing.clear()
        if narrow and family in growing and growing[family].size < width * width:
            growing[family].weight += unit.weight
            growing[family].bias += unit.bias
        else:
            joined.append(unit)
            growing |= {family: unit} if narrow else {}
    return joined
