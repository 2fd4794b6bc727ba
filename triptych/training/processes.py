"""Data-parallel runs, on each framework's own engine. Every process runs the same command."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

from triptych.system.hardware import usable_cores
from triptych_specs.errors import InputError, require_at_least

_SHUTDOWN_SECONDS = 3600  # the others wait while the first process validates and saves


@dataclass(frozen=True)
class Processes:
    """This process's place among those of a run. The first one alone reports and writes."""

    impl: str
    count: int = 1
    index: int = 0
    coordinator: str | None = None

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def joined(self, device: str) -> AbstractContextManager[None]:
        """Wait for all the others. A `Trainer` made in here takes a shard of each batch."""
        if self.count == 1:
            halve_the_cpu(self.impl, device)
            return nullcontext()
        return _torch_group(device) if self.impl == "torch" else self._jax_group()

    @contextmanager
    def _jax_group(self) -> Iterator[None]:
        import jax

        jax.distributed.initialize(
            self.coordinator,
            self.count,
            self.index,
            cluster_detection_method="deactivate",
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
            coordinator_bind_address=self.coordinator,  # the default is every interface
        )
        yield
        jax.distributed.shutdown()  # not after a failure: it would wait for the others


def halve_the_cpu(impl: str, device: str) -> None:
    """Have JAX see two CPU devices, so that a Flax `Trainer` gives each half of a batch.

    XLA shares small operations out between cores badly, and whole steps well. This lasts for the
    process. It does nothing if JAX has started, or has been given a number of devices.
    """
    if (impl, device) != ("flax", "cpu") or len(usable_cores()) < 2:
        return
    import jax

    is_set = jax.config.values["jax_num_cpu_devices"] > 0
    if not is_set and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", 2)


def find_processes(impl: str, coordinator: str | None, count: int, index: int) -> Processes:
    """PyTorch's come from torchrun's environment, and JAX's from the arguments."""
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    given = (coordinator, count, index) != (None, 1, 0)
    if impl == "torch":
        if given:
            raise InputError("coordinator and processes are Flax's: start PyTorch with torchrun")
        return Processes(impl, launched, int(os.environ["RANK"]) if launched > 1 else 0)
    if not given:
        if launched > 1:
            raise InputError("torchrun is for PyTorch: give Flax a coordinator and processes")
        return Processes(impl)
    require_at_least(2, processes=count)
    if not 0 <= index < count:
        raise InputError(f"process_id must be from 0 to {count - 1}, not {index}")
    host, _, port = (coordinator or "").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"coordinator must be HOST:PORT of process 0, not {coordinator!r}")
    return Processes(impl, count, index, coordinator)


@contextmanager
def _torch_group(device: str) -> Iterator[None]:
    import torch

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        torch.distributed.barrier()
        yield
    finally:
        torch.distributed.destroy_process_group()
