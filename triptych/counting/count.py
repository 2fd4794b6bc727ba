"""`count`, and its result."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from triptych.counting.conventions import Convention, explain
from triptych.counting.fitting import largest_batches, parse_bytes
from triptych.counting.rows import Row, parameter_rows
from triptych.loading.sources import ModelName, Source, resolve
from triptych.output.display import Displayable
from triptych.sizing import costs
from triptych.sizing.activations import Activations, saved_activations
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, count_parameters, symbol_values
from triptych_specs.errors import require_at_least
from triptych_specs.scalars import with_python_numbers
from triptych_specs.shapes import Step, choose_lengths, walk_shapes

if TYPE_CHECKING:
    from triptych.checkpoints.stored_weights import UnusedTensor

DEFAULT_LENGTH = 128

# Table 3 of the paper. Its exact vocabulary and conventions are not published.
_PAPER_TOTALS = {"base": "65M", "big": "213M"}


@dataclass(frozen=True)
class StoredTensors:
    """An account of every number in a checkpoint's weight files."""

    total: int
    used: int
    unused: "list[UnusedTensor]"


@dataclass(frozen=True, repr=False)
class Count(Displayable):
    """`to_dict()` holds all of it; docs/counts.md says what each figure means."""

    name: str
    config: TransformerConfig
    batch_size: int
    src_len: int
    tgt_len: int
    parameters: ParameterCount
    rows: list[Row]
    shapes: list[Step]
    flops: dict[str, int]
    memory: dict[str, dict[str, int]]  # dtype, then use
    activations: Activations  # in float32
    budget: int | None  # bytes
    largest_batch: dict[str, dict[str, int]] | None  # dtype, then inference or training
    stored: StoredTensors | None
    expected: int | None
    explanations: list[tuple[Convention, ...]]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        result = {
            "model": self.name,
            "config": self.config.model_dump(),
            "batch_size": self.batch_size,
            "src_len": self.src_len,
            "tgt_len": self.tgt_len,
            "parameters": {"total": self.parameters.total, **asdict(self.parameters)},
            "formula": self.rows[-1].formula,
            "symbols": symbol_values(self.config),
            "rows": [asdict(row) for row in self.rows],
            "shapes": [asdict(step) for step in self.shapes],
            "flops": self.flops,
            "memory": self.memory,
            "activations": {"total": self.activations.total, **asdict(self.activations)},
            "stored": self.stored and asdict(self.stored),
            "notes": self.notes,
        }
        if self.expected is not None:
            found = [[asdict(convention) for convention in each] for each in self.explanations]
            result["expect"] = {"total": self.expected, "explanations": found}
        if self.budget is not None:
            result["fits"] = {"bytes": self.budget, "largest_batch": self.largest_batch}
        return result

    def __rich__(self) -> RenderableType:
        from triptych.counting.tables import render

        return render(self)


@with_python_numbers
def count(
    model: ModelName,
    *,
    batch_size: int = 1,
    src_len: int | None = None,
    tgt_len: int | None = None,
    expect: int | None = None,
    memory: int | str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Count:
    """Explain a model's parameters, shapes, FLOPs and memory. It needs only the config.

    The lengths default to 128, or to `max_len` if that is less. With `expect`, it also looks for
    the fewest conventions under which the total would be that number. With `memory`, in
    bytes or like "16GB", it finds the largest batch that fits, for inference and for training.
    """
    require_at_least(1, batch_size=batch_size)
    require_at_least(0, expect=expect)
    budget = None if memory is None else parse_bytes(memory)
    source = resolve(model, overrides, need_weights=False)
    config = source.config
    src_len, tgt_len = choose_lengths(config, src_len, tgt_len, DEFAULT_LENGTH, DEFAULT_LENGTH)
    sizes = (config, batch_size, src_len, tgt_len)
    forward = costs.forward_flops(*sizes)
    dtypes = costs.BYTES_PER_NUMBER
    saved = {dtype: saved_activations(*sizes, dtype) for dtype in dtypes}
    largest = None
    if budget is not None:
        largest = {d: largest_batches(config, src_len, tgt_len, d, budget) for d in dtypes}
    stored = None if overrides else _account_for_tensors(source)
    unused: Counter[str] = Counter()
    for tensor in stored.unused if stored else []:
        unused[tensor.kind] += tensor.size
    notes = []
    if source.name in _PAPER_TOTALS and not overrides:
        notes.append(
            f"The paper gives {_PAPER_TOTALS[source.name]} for this model. That differs from this "
            "exact count, and the paper does not say how it counted."
        )
    return Count(
        source.name,
        *sizes,
        parameters=count_parameters(config),
        rows=list(parameter_rows(config)),
        shapes=walk_shapes(*sizes),
        flops={
            "forward": forward.total,
            "training_step": costs.training_flops(*sizes),
            "decoding_step": costs.decoding_flops(*sizes),
            **{f"forward_{part}": flops for part, flops in asdict(forward).items()},
        },
        memory={d: costs.memory_bytes(*sizes, d) | {"activations": saved[d].total} for d in dtypes},
        activations=saved["float32"],
        budget=budget,
        largest_batch=largest,
        stored=stored,
        expected=expect,
        explanations=[] if expect is None else explain(config, expect, unused),
        notes=notes,
    )


def _account_for_tensors(source: Source) -> StoredTensors | None:
    if source.checkpoint is None or not source.checkpoint.has_weights:
        return None
    weights = source.checkpoint.weights(source.config)
    total, unused = weights.stored_size(), weights.unused()
    return StoredTensors(total, total - sum(tensor.size for tensor in unused), unused)
