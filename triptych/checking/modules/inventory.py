"""What a model holds and uses, in terms that name no framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triptych.running.backends import HostArray
from triptych.running.batches import Ids

Call = Callable[[Any, Any, Any], Any]  # model, src, tgt

# What models call their number of heads, and their pad id. Experiments check both.
HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads", "heads", "h")
PAD_IDS = tuple(
    f"{side}{name}"
    for side in ("", "src_", "tgt_", "trg_")
    for name in ("pad_id", "pad_idx", "pad_token_id", "padding_idx")
)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    kind: str = ""  # "table" or "out_first" (a matrix stored as (out, in)), where its module says
    fixed: bool = False  # a table of sinusoids, which is code rather than a weight


@dataclass(frozen=True)
class Use:
    name: str
    ids: Ids | None = None  # the rows that were looked up, if it was used as a table


class Subject(ABC):
    """A private copy of somebody's model, in evaluation mode, whose tensors can be replaced."""

    model: Any
    tensors: dict[str, Tensor]
    was_training: bool = False

    @abstractmethod
    def run(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any: ...

    @abstractmethod
    def record(self, call: Call, src: Ids | None, tgt: Ids | None) -> list[Use]:
        """Every use of a tensor during a call, in order, even of one that is not in `tensors`."""

    @abstractmethod
    def load(self, values: Mapping[str, HostArray]) -> None: ...

    @abstractmethod
    def modules(self) -> list[Any]: ...

    def run_for_inference(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        """`run` without gradients, where a framework may then take another path."""
        return self.run(call, src, tgt)

    def hints(self, attributes: Sequence[str]) -> list[int]:
        """The whole numbers that its modules, or their configs, keep under these names."""
        holders = [vars(module) for module in self.modules()]
        holders += [getattr(holder.get("config"), "__dict__", {}) for holder in holders]
        found = (holder.get(attribute) for attribute in attributes for holder in holders)
        return list(dict.fromkeys(value for value in found if type(value) is int))


def holds_sinusoids(table: HostArray) -> bool:
    """Position 0 has sines of 0 and cosines of 1, which no training leaves in place."""
    if table.ndim < 2 or abs(table).max() > 1:
        return False
    rows = table.reshape(-1, table.shape[-1])
    # Some tables begin with a row of zeros for padding.
    return any(set(row) == {0, 1} and row.sum() == len(row) // 2 for row in rows[:2])
