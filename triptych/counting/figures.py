"""What a count found."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from triptych.counting.conventions import Convention
from triptych.counting.rows import Row
from triptych.models.costs.activations import Activations
from triptych.models.costs.training import Setup
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, symbol_values
from triptych_specs.shapes import Step

if TYPE_CHECKING:
    from triptych.models.checkpoints.stored_weights import UnusedTensor


@dataclass(frozen=True)
class StoredTensors:
    """An account of every number in a checkpoint's weight files."""

    total: int
    used: int
    unused: "list[UnusedTensor]"


@dataclass(frozen=True, repr=False)
class Figures:
    """`to_dict()` holds all of it; docs/counts.md says what each figure means."""

    name: str
    config: TransformerConfig
    batch_size: int
    src_len: int
    tgt_len: int
    parameters: ParameterCount
    active_parameters: int  # those that one token goes through
    rows: list[Row]
    shapes: list[Step]
    flops: dict[str, int]
    memory: dict[str, dict[str, int]]  # dtype, then use
    setup: Setup
    activations: Activations  # in float32
    budget: int | None  # bytes
    largest_batch: dict[str, dict[str, int]] | None  # dtype, then inference or training
    devices_needed: dict[str, dict[str, int | None]] | None  # likewise
    stored: StoredTensors | None
    expected: int | None
    explanations: list[tuple[Convention, ...]]
    notes: list[str]
    only: str | None = None  # the one table to print

    def to_dict(self) -> dict[str, Any]:
        result = {
            "model": self.name,
            "config": self.config.model_dump(),
            "batch_size": self.batch_size,
            "src_len": self.src_len,
            "tgt_len": self.tgt_len,
            "parameters": {"total": self.parameters.total, **asdict(self.parameters)},
            "active_parameters": self.active_parameters,
            "formula": self.rows[-1].formula,
            "symbols": symbol_values(self.config),
            "rows": [asdict(row) for row in self.rows],
            "shapes": [asdict(step) for step in self.shapes],
            "flops": self.flops,
            "setup": asdict(self.setup),
            "memory": self.memory,
            "activations": {"total": self.activations.total, **asdict(self.activations)},
            "stored": self.stored and asdict(self.stored),
            "notes": self.notes,
        }
        if self.expected is not None:
            found = [[asdict(convention) for convention in each] for each in self.explanations]
            result["expect"] = {"total": self.expected, "explanations": found}
        if self.budget is not None:
            result["fits"] = {
                "bytes": self.budget,
                "largest_batch": self.largest_batch,
                "devices_needed": self.devices_needed,
            }
        return result
