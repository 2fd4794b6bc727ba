"""The workload of one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from triptych.benchmarking.compiling import jitted, torch_compiled
from triptych.benchmarking.contest import Runner, Seat, Workload
from triptych.benchmarking.models import ADJECTIVES, Stored
from triptych.benchmarking.records import Kind, Race
from triptych.models.costs.formulas import forward_flops
from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Batch
from triptych.verify.agreement import TOLERANCES, relative_error
from triptych_specs.config import TransformerConfig


@dataclass(frozen=True)
class Forward:
    model: Stored
    batch: Batch

    def real(self, output: HostArray) -> HostArray:
        """The output at the positions that are not padding."""
        padding = self.batch.tgt_padding
        padding = self.batch.src_padding if padding is None else padding
        assert padding is not None
        return output[~padding] if output.ndim > 2 else output  # a text's labels have no positions


def forward_workload(title: str, model: Stored, batch: Batch, exact: Kind = "written") -> Workload:
    """`exact` is the kind of NumPy model that gives the reference."""
    task = Forward(model, batch)
    reference = task.real(model.load("numpy", exact, dtype="float64").model(**batch.arguments))
    race = Race(
        name="forward",
        title=title,
        error_measure=f"the worst token's error against NumPy in float64, {ADJECTIVES[exact]}",
        tolerance=TOLERANCES["float32"].output,
        amount=sum((~x).sum() for x in (batch.src_padding, batch.tgt_padding) if x is not None),
        useful_flops=useful_flops(model.config, batch),
    )
    return Workload(race, task, partial(relative_error, reference=reference), model.config)


def useful_flops(config: TransformerConfig, batch: Batch) -> int:
    """What the rows would cost if each ran alone, without padding."""
    src_lens, tgt_lens = np.broadcast_arrays(
        *(0 if x is None else (~x).sum(axis=1) for x in (batch.src_padding, batch.tgt_padding))
    )
    lengths = zip(src_lens.tolist(), tgt_lens.tolist(), strict=True)
    return sum(forward_flops(config, 1, src_len, tgt_len).total for src_len, tgt_len in lengths)


def build_forward(impl: str, kind: Kind, task: Forward, seat: Seat) -> Runner:
    backend = seat.backend(impl)
    model = task.model.load(impl, kind, seat.device).model
    arguments = backend.arrays(task.batch.arguments)
    call: Callable[..., object] = model
    if (impl, kind) == ("flax", "written"):
        call = jitted(model)
    elif kind == "compiled":
        # Layers that are alike share one compilation, where the whole model's takes minutes.
        for stack in model.config.stacks:
            for layer in getattr(model, stack).layers:
                layer.forward = torch_compiled(layer.forward, seat)
    return Runner(
        lambda: seat.finished(call(**arguments)), lambda x: task.real(backend.numpy(x)), model
    )
