"""What a model holds and uses, in terms that name no framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from triptych.backends import HostArray
from triptych.batches import Ids

Call = Callable[[Any, Any, Any], Any]  # model, src, tgt

# What models call their number of heads.
HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads", "heads", "h")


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
    def record(self, call: Call, src: Ids | None, tgt: Ids | None) -> tuple[Any, list[Use]]:
        """`run`, and every use of a tensor in order."""

    @abstractmethod
    def load(self, values: Mapping[str, HostArray]) -> None: ...

    @abstractmethod
    def modules(self) -> list[Any]: ...

    def run_for_inference(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        """`run` without gradients, where a framework may then take another path."""
        return self.run(call, src, tgt)

    def head_count(self, d_model: int) -> int | None:
        for attribute in HEAD_COUNTS:
            for module in self.modules():
                count = vars(module).get(attribute)
                if type(count) is int and count > 0 and d_model % count == 0:
                    return count
        return None


def holds_sinusoids(table: HostArray) -> bool:
    """Position 0 has sines of 0 and cosines of 1, which no training leaves in place."""
    rows = table.reshape(-1, table.shape[-1]) if table.ndim > 1 else table[None][:0]
    return len(rows) > 2 and abs(rows).max() <= 1 and any(set(row) == {0, 1} for row in rows[:2])
