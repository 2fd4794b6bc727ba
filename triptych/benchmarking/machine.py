"""The hardware, the versions, and the best rates of arithmetic and memory that they reach."""

import copy
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import numpy as np
import psutil

from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import IMPORTS, Contestant, Runner, Seat, Workload
from triptych.benchmarking.process import environment
from triptych.benchmarking.records import Machine, Race
from triptych.benchmarking.results import Results
from triptych.models.running.backends import LABELS, HostArray
from triptych.system.hardware import cpu_name, describe_hardware, versions
from triptych.verify.agreement import TOLERANCES, relative_error

Product = tuple[HostArray, HostArray, int]  # left times the transpose of so many copies of right

_MATRIX_SIZES = {"cpu": 1024, "cuda": 4096}
_STREAMED_BYTES = 2**29  # more than a processor's caches hold


def start_results(arena: Arena, command: str = "") -> Results:
    """Results with no workloads yet. The machine's rates are measured only for a profile."""
    machine = Machine(
        cpu=cpu_name(),
        cores=os.cpu_count() or 1,
        threads=len(arena.cores),
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
        device=arena.device,
        gpu=describe_hardware(arena.on_device, "cuda") if arena.device == "cuda" else None,
        blas=_blas(),
        versions=versions(),
    )
    if arena.profile:
        size = _MATRIX_SIZES[arena.device]
        left, right = np.random.default_rng(0).standard_normal((2, size, size), "f4")
        seconds = _time_product(arena, (left, right, 1), _PRODUCTS)
        machine.matmul_flops_per_second = {name: 2 * size**3 / x for name, x in seconds.items()}
        # One row times a large matrix, as in decoding.
        streamed = left[:1], right, _STREAMED_BYTES // right.nbytes
        seconds = _time_product(arena, streamed, _PRODUCTS[:-1])
        machine.read_bytes_per_second = _STREAMED_BYTES / min(seconds.values())
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Results(date=date, command=command, machine=machine, workloads=[])


def _blas() -> str:
    """NumPy's library and kernel, as a contestant's process finds them."""
    command = [sys.executable, "-P", "-m", "threadpoolctl", "--import", "numpy"]
    for pool in json.loads(subprocess.check_output(command, env=environment(1))):
        if pool["user_api"] == "blas":
            kernel = f", {pool['architecture']} kernel" if "architecture" in pool else ""
            return f"{pool['internal_api']} {pool['version']}{kernel}"
    return str(np.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"])


def _time_product(arena: Arena, product: Product, libraries: list[Contestant]) -> dict[str, float]:
    """Each library's fastest call."""
    left, right, copies = product
    error = partial(relative_error, reference=np.tile(left[:1].astype(float) @ right.T, copies))
    tolerance = TOLERANCES["float32"].output
    race = Race(name="products", title="matrix products", error_measure="", tolerance=tolerance)
    patient = copy.copy(arena)
    patient.time_limit, patient.rounds = Arena.time_limit, Arena.rounds
    race = patient.race(Workload(race, product, error), libraries)
    return {entry.label: min(entry.seconds) for entry in race.timed()}


def _build_product(impl: str, product: Product, seat: Seat, onednn: bool = False) -> Runner:
    backend = seat.backend(impl)
    left, right = backend.array(product[0]), backend.array(np.tile(product[1], (product[2], 1)))
    multiply: Callable[..., object] = np.inner
    if impl == "flax":
        import jax

        multiply = jax.jit(partial(jax.numpy.inner, precision="highest"))
    elif impl == "torch":
        import torch

        multiply = torch.nn.functional.linear
        left, right = (left.to_mkldnn(), right.to_mkldnn()) if onednn else (left, right)
    return Runner(
        lambda: seat.finished(multiply(left, right)),
        lambda output: backend.numpy(output.to_dense() if onednn else output)[:1],
    )


_PRODUCTS = [
    *(Contestant(x, LABELS[x], "peer", partial(_build_product, x), IMPORTS[x]) for x in LABELS),
    Contestant("onednn", "oneDNN", "peer", partial(_build_product, "torch", onednn=True), ()),
]
