"""Data-parallel runs, on each framework's own engine. Every process runs the same command."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from triptych.models.running.backends import get_backend
from triptych_specs.errors import InputError, require_at_least

PATIENCE = timedelta(days=1)  # the others wait while the first process validates and saves


@dataclass(frozen=True)
class Processes:
    """This process's place among those of a run. The first one alone reports and writes."""

    impl: str
    device: str
    count: int = 1
    index: int = 0
    coordinator: str | None = None

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def joined(self) -> AbstractContextManager[None]:
        """Wait for all the others. A `Trainer` made in here takes a shard of each batch."""
        if self.count == 1:
            return nullcontext()
        return self._torch_group() if self.impl == "torch" else self._jax_group()

    def largest(self, number: int) -> int:
        """The largest of all the processes' numbers. All must call this together."""
        if self.count == 1:
            return number
        if self.impl == "flax":
            from jax.experimental.multihost_utils import process_allgather

            return int(process_allgather(np.int32(number)).max())
        import torch

        tensor = torch.tensor(number, device=self.device)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return int(tensor)

    @contextmanager
    def _torch_group(self) -> Iterator[None]:
        import torch

        if self.device == "cuda":
            gpu, gpus = _from_torchrun("LOCAL_RANK"), torch.cuda.device_count()
            if gpu >= gpus:
                raise InputError(f"each process needs a GPU of its own, and there are only {gpus}")
            torch.cuda.set_device(gpu)
        engine = "nccl" if self.device == "cuda" else "gloo"
        torch.distributed.init_process_group(engine, timeout=PATIENCE)
        try:
            torch.distributed.barrier()
            yield
        finally:
            torch.distributed.destroy_process_group()

    @contextmanager
    def _jax_group(self) -> Iterator[None]:
        import jax

        jax.distributed.initialize(
            self.coordinator,
            self.count,
            self.index,
            cluster_detection_method="deactivate",
            shutdown_timeout_seconds=int(PATIENCE.total_seconds()),
            coordinator_bind_address=self.coordinator,  # the default is every interface
        )
        if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            neighbours = self._seeing_the_same_gpus()
            if len(neighbours) > 1:  # each would take them all
                jax.config.update("jax_cuda_visible_devices", str(neighbours.index(self.index)))
        yield
        jax.distributed.shutdown()  # not after a failure: it would wait for the others

    def _seeing_the_same_gpus(self) -> list[int]:
        """Asked through the coordinator, because JAX's public collectives would open the GPUs."""
        from jax._src.distributed import global_state

        store, wait = global_state.client, int(1000 * PATIENCE.total_seconds())
        assert store is not None
        own = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
        store.key_value_set(f"triptych/gpus/{self.index}", own)
        seen = [store.blocking_key_value_get(f"triptych/gpus/{i}", wait) for i in range(self.count)]
        return [index for index, theirs in enumerate(seen) if theirs == own]


def find_processes(
    impl: str, device: str, coordinator: str | None, count: int, index: int
) -> Processes:
    """PyTorch's come from torchrun's environment, and JAX's from the arguments."""
    launched = _from_torchrun("WORLD_SIZE") if "WORLD_SIZE" in os.environ else 1
    given = (coordinator, count, index) != (None, 1, 0)
    if impl == "torch":
        if given:
            raise InputError("coordinator and processes are Flax's: start PyTorch with torchrun")
        get_backend(impl, device)  # a missing GPU is refused before anybody waits
        if launched < 2:
            return Processes(impl, device)
        _from_torchrun("MASTER_PORT")
        return Processes(impl, device, launched, _from_torchrun("RANK"))
    if not given:
        if launched > 1:
            raise InputError("torchrun is for PyTorch: give Flax a coordinator and processes")
        get_backend(impl, device)  # not in a group, which must be joined before JAX starts
        return Processes(impl, device)
    require_at_least(2, processes=count)
    if not 0 <= index < count:
        raise InputError(f"process_id must be from 0 to {count - 1}, not {index}")
    host, _, port = (coordinator or "").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"coordinator must be HOST:PORT of process 0, not {coordinator!r}")
    return Processes(impl, device, count, index, coordinator)


def _from_torchrun(name: str) -> int:
    if not (value := os.environ.get(name, "")).isdecimal():
        raise InputError(
            f"WORLD_SIZE is set, so {name} must be a whole number, not {value!r}: "
            "start with torchrun, or unset WORLD_SIZE"
        )
    return int(value)
