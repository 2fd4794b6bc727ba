"""The workload of one forward pass."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from triptych.benchmarking.contest import Kind, Runner, Seat, Workload
from triptych.benchmarking.models import Stored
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


def forward_workload(
    name: str, title: str, model: Stored, batch: Batch, reference: Kind = "written"
) -> Workload:
    task = Forward(model, batch)
    exact = model.load("numpy", reference, dtype="float64").model
    error = partial(relative_error, reference=task.real(exact(**batch.arguments)))
    flops = useful_flops(model.config, batch)
    measure = f"the worst token's error against {'tuned ' * (reference == 'tuned')}NumPy in float64"
    tolerance = TOLERANCES["float32"].output
    return Workload(name, title, task, error, tolerance, measure, flops, config=model.config)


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
    call: Callable[..., object] = model
    if (impl, kind) == ("flax", "written"):
        call = _jitted(model)
    elif kind == "compiled":
        call = torch_compiled(model, seat)
    arguments = backend.arrays(task.batch.arguments)
    return Runner(
        lambda: seat.finished(call(**arguments)),
        lambda output: task.real(backend.numpy(output)),
        model,
    )


def torch_compiled(model: Callable[..., object], seat: Seat) -> Callable[..., object]:
    """At its best for inference: static shapes, and frozen weights, which it may prepack."""
    # Nothing that an earlier command compiled may shorten the first call.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(seat.scratch / "inductor")
    import torch
    from torch._inductor import config

    config.freezing = True
    return torch.compile(model, dynamic=False)


def _jitted(model: Callable[..., object]) -> Callable[..., object]:
    """The weights and inputs are arguments: XLA would fold a product of captured arrays away."""
    import jax
    from flax import nnx

    graph, state = nnx.split(model)
    call = jax.jit(lambda state, **arguments: nnx.merge(graph, state)(**arguments))
    return partial(call, state)
