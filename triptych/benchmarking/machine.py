"""The hardware, the versions, and the best rates of arithmetic and memory that they reach."""

import copy
import os
import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import psutil
from threadpoolctl import threadpool_info

from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant, Runner, Seat, Workload
from triptych.benchmarking.records import Machine
from triptych.benchmarking.results import Results
from triptych.models.running.backends import LABELS, HostArray
from triptych.system.hardware import cpu_name, versions
from triptych.verify.agreement import TOLERANCES, relative_error

_LIBRARIES = {"torch": "torch", "flax": "jax", "numpy": "numpy"}
_MATRIX_SIZES = {"cpu": 1024, "cuda": 4096}
_CHECKED_ROWS = 8
_STREAMED_BYTES = 2**29  # more than a processor's caches hold


@dataclass(frozen=True)
class _Product:
    """(rows, size) times the transpose of (copies × size, size)."""

    rows: int
    size: int
    copies: int = 1

    def factors(self) -> tuple[HostArray, HostArray]:
        left, right = np.random.default_rng(0).standard_normal((2, self.size, self.size), "f4")
        return left[: self.rows], np.tile(right, (self.copies, 1))


def start_results(arena: Arena, contestants: Iterable[Contestant], command: str = "") -> Results:
    """Results with no workloads yet. Products are timed in the libraries that take part."""
    imported = {"numpy", *(module for one in contestants for module in one.imports)}
    products = [product for product in _PRODUCTS if imported.issuperset(product.imports)]
    if arena.device != "cpu":
        products = [product for product in products if product.name != "onednn"]
    size = _MATRIX_SIZES[arena.device]
    seconds, facts = _time_products(arena, products, _Product(size, size))
    machine = Machine(
        cpu=cpu_name(),
        cores=os.cpu_count() or 1,
        threads=len(arena.cores),
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
        device=arena.device,
        gpu=facts.get("gpu"),
        blas=facts.get("blas", "unknown"),
        versions=versions(),
        matmul_flops_per_second={name: 2 * size**3 / time for name, time in seconds.items()},
        read_bytes_per_second=_read_rate(arena, products) if arena.profile else None,
    )
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Results(date=date, command=command, machine=machine, workloads=[])


def _read_rate(arena: Arena, products: list[Contestant]) -> float | None:
    """Bytes a second in the best library, for one row times a large matrix, as in decoding."""
    size = _MATRIX_SIZES[arena.device]
    product = _Product(1, size, copies=_STREAMED_BYTES // (4 * size**2))
    seconds, _ = _time_products(arena, [x for x in products if x.name != "onednn"], product)
    return _STREAMED_BYTES / min(seconds.values()) if seconds else None


def _time_products(
    arena: Arena, products: list[Contestant], product: _Product
) -> tuple[dict[str, float], dict[str, str]]:
    """Each library's fastest call, and what only a contestant's process can tell."""
    facts = {}
    left, right = replace(product, copies=1).factors()
    reference = np.tile(left[:_CHECKED_ROWS].astype(np.float64) @ right.T, product.copies)

    def error(output: tuple[HostArray, dict[str, str]]) -> float:
        facts.update(output[1])
        return relative_error(output[0], reference)

    workload = Workload("matrix products", "", product, error, TOLERANCES["float32"].output)
    patient = copy.copy(arena)
    patient.time_limit = Arena.time_limit
    race = patient.race(workload, products, rounds=min(2 * arena.rounds, 6))
    return {entry.label: min(entry.seconds) for entry in race.timed()}, facts


def _build_product(impl: str, product: _Product, seat: Seat, onednn: bool = False) -> Runner:
    backend = seat.backend(impl)
    left, right = map(backend.array, product.factors())
    multiply: Callable[..., object] = _multiply
    facts = {}
    if impl == "flax":
        import jax

        multiply = jax.jit(partial(jax.numpy.inner, precision="highest"))
    elif impl == "torch":
        import torch

        multiply = torch.nn.functional.linear
        if left.is_cuda:
            facts["gpu"] = torch.cuda.get_device_name()
        elif onednn:
            left, right = left.to_mkldnn(), right.to_mkldnn()
    else:
        facts["blas"] = _blas()

    def read(output: Any) -> tuple[HostArray, dict[str, str]]:
        return backend.numpy(output.to_dense() if onednn else output)[:_CHECKED_ROWS], facts

    return Runner(lambda: seat.finished(multiply(left, right)), read)


def _multiply(left: HostArray, right: HostArray) -> HostArray:
    return left @ right.T


def _blas() -> str:
    """SciPy may have loaded a BLAS of its own beside NumPy's."""
    for pool in sorted(threadpool_info(), key=lambda pool: "numpy" not in pool["filepath"]):
        if pool["user_api"] == "blas":
            kernel = f", {pool['architecture']} kernel" if "architecture" in pool else ""
            return f"{pool['internal_api']} {pool['version']}{kernel}"
    return str(np.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"])


_PRODUCTS = [
    *(
        Contestant(impl, LABELS[impl], "peer", partial(_build_product, impl), (library,))
        for impl, library in _LIBRARIES.items()
    ),
    Contestant(
        "onednn", "oneDNN", "peer", partial(_build_product, "torch", onednn=True), ("torch",)
    ),
]
