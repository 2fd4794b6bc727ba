"""`count`: a model's figures, from its config alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rich.console import RenderableType

from triptych.counting.conventions import explain
from triptych.counting.figures import Figures, StoredTensors
from triptych.counting.fitting import MOST_DEVICES, devices_needed, largest_batches, parse_bytes
from triptych.counting.rows import parameter_rows
from triptych.counting.tables import TABLES, render
from triptych.models.costs import formulas
from triptych.models.costs.training import Setup
from triptych.models.sources import ModelName, Source, resolve
from triptych.system.display import Displayable
from triptych_specs.counts import count_parameters
from triptych_specs.errors import InputError, require_at_least, require_at_most
from triptych_specs.scalars import with_python_numbers
from triptych_specs.shapes import choose_lengths, walk_shapes

DEFAULT_LENGTH = 128

# Table 3 of the paper. Its exact vocabulary and conventions are not published.
_PAPER_TOTALS = {"base": "65M", "big": "213M"}


class Count(Figures, Displayable):
    """The figures, which print as tables."""

    def __rich__(self) -> RenderableType:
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
    mixed_precision: bool = False,
    fused_attention: bool = False,
    recompute: bool = False,
    devices: int = 1,
    only: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Count:
    """Explain a model's parameters, shapes, FLOPs and memory. It needs only the config.

    The lengths default to 128, or to `max_len` if that is less. With `expect`, it also looks for
    the fewest conventions under which the total would be that number. With `memory`, in
    bytes or like "16GB", it finds the largest batch that fits, for inference and for training.
    The next four say how the model is trained (see docs/counts.md). With `only`, it prints as one
    table: parameters, shapes, flops or memory.
    """
    require_at_least(1, batch_size=batch_size, devices=devices)
    require_at_most(MOST_DEVICES, devices=devices)
    if only is not None and only not in TABLES:
        raise InputError(f"only must be one of {', '.join(TABLES)}, not {only!r}")
    setup = Setup(mixed_precision, fused_attention, recompute, devices)
    require_at_least(0, expect=expect)
    budget = None if memory is None else parse_bytes(memory)
    source = resolve(model, overrides, need_weights=False)
    config = source.config
    src_len, tgt_len = choose_lengths(config, src_len, tgt_len, DEFAULT_LENGTH, DEFAULT_LENGTH)
    sizes = (config, batch_size, src_len, tgt_len)
    forward = formulas.forward_flops(*sizes)
    dtypes = formulas.BYTES_PER_NUMBER
    largest = fewest = None
    if budget is not None:
        largest = {d: largest_batches(setup, sizes, d, budget) for d in dtypes}
        fewest = {d: devices_needed(setup, sizes, d, budget) for d in dtypes}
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
        active_parameters=formulas.active_parameters(config),
        rows=list(parameter_rows(config)),
        shapes=walk_shapes(*sizes),
        flops={
            "forward": forward.total,
            "training_step": formulas.training_flops(*sizes),
            "decoding_step": formulas.decoding_flops(*sizes),
            **{f"forward_{part}": flops for part, flops in asdict(forward).items()},
            "beyond_windows": formulas.flops_beyond_windows(*sizes),
        },
        memory={dtype: setup.held_bytes(sizes, dtype) for dtype in dtypes},
        setup=setup,
        activations=setup.activations(sizes, "float32"),
        budget=budget,
        largest_batch=largest,
        devices_needed=fewest,
        stored=stored,
        expected=expect,
        explanations=[] if expect is None else explain(config, expect, unused),
        notes=notes,
        only=only,
    )


def _account_for_tensors(source: Source) -> StoredTensors | None:
    if source.checkpoint is None or not source.checkpoint.has_weights:
        return None
    weights = source.checkpoint.weights(source.config)
    total, unused = weights.stored_size(), weights.unused()
    return StoredTensors(total, total - sum(tensor.size for tensor in unused), unused)
