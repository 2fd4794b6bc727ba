"""The hardware, the versions, and the best rate of matrix products that they reach."""

import copy
import os
import platform
from collections.abc import Iterable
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
from triptych.running.agreement import TOLERANCES, relative_error
from triptych.running.backends import LABELS, HostArray
from triptych.system.hardware import cpu_name, versions

_LIBRARIES = {"torch": "torch", "flax": "jax", "numpy": "numpy"}
_MATRIX_SIZES = {"cpu": 1024, "cuda": 4096}
_CHECKED_ROWS = 8


def start_results(arena: Arena, contestants: Iterable[Contestant], command: str = "") -> Results:
    """Results with no workloads yet. Products are timed in the libraries that take part."""
    imported = {"numpy", *(module for one in contestants for module in one.imports)}
    products = [product for product in _PRODUCTS if imported.issuperset(product.imports)]
    if arena.device != "cpu":
        products = [product for product in products if product.name != "onednn"]
    rates, facts = _time_products(arena, products)
    arena.machine = Machine(
        cpu=cpu_name(),
        cores=os.cpu_count() or 1,
        threads=len(arena.cores),
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
        device=arena.device,
        gpu=facts.get("gpu"),
        blas=facts.get("blas", "unknown"),
        versions=versions(),
        matmul_flops_per_second=rates,
    )
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Results(date=date, command=command, machine=arena.machine, workloads=[])


def _time_products(
    arena: Arena, products: list[Contestant]
) -> tuple[dict[str, float], dict[str, str]]:
    """FLOP/s of each library's fastest call, and what only a contestant's process can tell."""
    size, facts = _MATRIX_SIZES[arena.device], {}
    left, right = _factors(size)
    reference = left[:_CHECKED_ROWS].astype(np.float64) @ right.T

    def error(output: tuple[HostArray, dict[str, str]]) -> float:
        facts.update(output[1])
        return relative_error(output[0], reference)

    workload = Workload("matrix products", "", size, error, TOLERANCES["float32"].output)
    patient = copy.copy(arena)
    patient.time_limit = Arena.time_limit
    race = patient.race(workload, products, rounds=min(2 * arena.rounds, 6))
    return {entry.label: 2 * size**3 / min(entry.seconds) for entry in race.timed()}, facts


def _factors(size: int) -> HostArray:
    return np.random.default_rng(0).standard_normal((2, size, size), dtype=np.float32)


def _build_product(impl: str, size: int, seat: Seat, onednn: bool = False) -> Runner:
    backend = seat.backend(impl)
    left, right = map(backend.array, _factors(size))
    multiply: Any = _multiply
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

    def read(product: Any) -> tuple[HostArray, dict[str, str]]:
        return backend.numpy(product.to_dense() if onednn else product)[:_CHECKED_ROWS], facts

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
