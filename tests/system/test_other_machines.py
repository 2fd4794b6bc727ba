"""Windows, containers and GPUs, each by simulation, and the process of a library's caller."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import psutil
import pytest
import torch

import triptych
from tests.support import ROOT, run_cli
from tests.system.windows import imitate_files
from tests.training.support import Project
from triptych import InputError
from triptych.benchmarking.arena import Arena
from triptych.models.running.backends import get_backend
from triptych.system import container
from triptych.system.hardware import THREAD_COUNTS, usable_cores
from triptych.system.memory import require_memory
from triptych.training.processes import Processes

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
MB = 10**6


@pytest.fixture
def environment(monkeypatch):
    """A copy of the environment, without what the command line sets."""
    kept = {k: v for k, v in os.environ.items() if k not in (PREALLOCATE, *THREAD_COUNTS)}
    monkeypatch.setattr(os, "environ", kept)
    return kept


def test_saving_and_training_ask_nothing_of_files_that_windows_refuses(tmp_path, monkeypatch):
    project = Project(tmp_path)
    imitate_files(monkeypatch)
    for more in (["--steps=1"], ["--steps=2", "--resume"], ["--steps=1", "--overwrite"]):
        assert project.train(*more).status == 0
    model = triptych.load(tmp_path / "run", "numpy")
    triptych.save(model, tmp_path / "saved")
    triptych.save(model, tmp_path / "saved", overwrite=True)
    assert triptych.load(tmp_path / "saved", "numpy").generate("eins") == model.generate("eins")


@pytest.mark.slow
def test_every_command_but_bench_runs_on_an_imitation_of_windows(tmp_path):
    (tmp_path / "port.py").write_text(
        "import impl_numpy\n"
        "def forward(config, weights, src, tgt):\n"
        "    return impl_numpy.Transformer.from_weights(config, weights)(src, tgt)\n"
    )
    path = os.pathsep.join(map(str, [ROOT, ROOT / "shared"]))
    command = [sys.executable, "-X", "warn_default_encoding", "-m", "tests.system.windows"]
    variables = os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "cp1252"}
    run = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True)
    assert run.returncode == 0, run.stderr.decode("cp1252")


def test_bench_says_why_it_does_not_run_on_windows(monkeypatch):
    monkeypatch.setattr("triptych.benchmarking.arena.sys", SimpleNamespace(platform="win32"))
    run_cli("bench", "tiny").assert_refused("Windows", "WSL")


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts the process into control groups, on a machine with 64 GB and eight cores."""
    monkeypatch.setattr(container, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(container, "GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64_000 * MB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def contain(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return contain


# Each allows 2.5 cores and 500 MB, of which 300 are in use, 100 of those by cached files.
CONTAINERS = {
    "version 2, with the limit on a parent": {
        "memberships": "0::/pod/container",
        "pod/container/memory.max": "max",
        "pod/container/cpu.max": "max 100000",
        "pod/memory.max": 500 * MB,
        "pod/memory.current": 300 * MB,
        "pod/memory.stat": f"anon {200 * MB}\nactive_file {40 * MB}\ninactive_file {60 * MB}",
        "pod/cpu.max": "250000 100000",
    },
    "version 1, with its own group mounted on top": {
        "memberships": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/\n0::/",
        "memory/memory.limit_in_bytes": 500 * MB,
        "memory/memory.usage_in_bytes": 300 * MB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MB}",
        "cpu/cpu.cfs_quota_us": 125000,
        "cpu/cpu.cfs_period_us": 50000,
    },
}
UNLIMITED = {
    "memberships": "4:memory:/\n2:cpu:/",
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_hold(contain, environment, name):
    contain(CONTAINERS[name])
    require_memory(300 * MB)
    with pytest.raises(InputError, match="300 MB is available within the container's limit"):
        triptych.load("big", "numpy")
    assert Arena().cores == [0, 1, 2]

    environment["MKL_NUM_THREADS"] = "7"
    run_cli("count", "tiny")
    assert (environment["OMP_NUM_THREADS"], environment["MKL_NUM_THREADS"]) == ("3", "7")


@pytest.mark.parametrize("files", [{}, UNLIMITED], ids=["no control groups", "no limits"])
def test_outside_a_container_the_whole_machine_is_used(contain, environment, files):
    contain(files)
    require_memory(64_000 * MB)
    run_cli("count", "tiny")
    assert (len(usable_cores()), "OMP_NUM_THREADS" in environment) == (8, False)


def test_only_the_command_line_tunes_the_process(tmp_path, monkeypatch, environment):
    class Reached(Exception):
        pass

    def stop_short_of_compiling(*_):
        raise Reached

    calls = []
    libc = SimpleNamespace(mallopt=lambda *_: calls.append("mallopt"))
    monkeypatch.setattr("ctypes.CDLL", lambda *_: libc)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(jax.config, "update", lambda name, _: calls.append(name))
    monkeypatch.setattr("triptych.training.process_settings.usable_cores", lambda: [0, 1])
    monkeypatch.setattr("triptych.training.run.trainer_class", stop_short_of_compiling)
    before = dict(environment)
    with pytest.raises(Reached):
        triptych.train(tmp_path, impl="flax")
    assert (calls, environment) == ([], before)

    with pytest.raises(Reached):
        run_cli("train", "--out", tmp_path, "--impl=flax")
    assert "mallopt" in calls
    assert environment[PREALLOCATE] == "false"


@pytest.mark.parametrize("optimize", [False, True])
def test_flaxs_weights_and_inputs_are_committed_to_the_chosen_device(optimize):
    model = triptych.load("tiny", "flax", optimize=optimize).model
    arrays = [*jax.tree.leaves((model.encoder, model.decoder, model.output))]
    arrays.append(get_backend("flax").array(jax.numpy.zeros(1).__array__()))
    assert len(arrays) > 20
    assert all(array.committed for array in arrays)


@pytest.mark.parametrize(("given", "seen"), [({}, "false"), ({PREALLOCATE: "true"}, "true")])
def test_jax_is_started_without_preallocation_and_the_environment_stays(
    monkeypatch, environment, given, seen
):
    at_start = []
    environment |= given
    before = dict(environment)
    monkeypatch.setattr(
        jax, "local_devices", lambda backend: at_start.append(environment[PREALLOCATE]) or [0]
    )
    get_backend("flax", "cuda")
    assert (at_start, environment) == ([seen], before)


@pytest.mark.parametrize(
    ("places", "gpus"),
    [
        ([("a", None), ("a", None)], ["0", "1"]),
        ([("a", None), ("b", None), ("a", None), ("b", None)], ["0", "0", "1", "1"]),
        ([("a", None), ("b", None)], ["all", "all"]),
        ([("a", "0,1"), ("a", "2,3")], ["all", "all"]),
    ],
    ids=["one host", "two on each host", "a host each", "shared out by the user"],
)
def test_flax_processes_that_see_the_same_gpus_take_one_each(
    monkeypatch, environment, places, gpus
):
    store, chosen = {}, {}
    client = SimpleNamespace(
        key_value_set=store.__setitem__, blocking_key_value_get=lambda key, _: store.get(key)
    )
    monkeypatch.setattr("jax._src.distributed.global_state", SimpleNamespace(client=client))
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr(jax.distributed, "shutdown", lambda: None)
    monkeypatch.setattr(jax.config, "update", chosen.__setitem__)

    def join(index):
        host, environment["CUDA_VISIBLE_DEVICES"] = places[index]
        monkeypatch.setattr("socket.gethostname", lambda: host)
        with Processes("flax", "cuda", len(places), index, "127.0.0.1:1").joined():
            return chosen.pop("jax_cuda_visible_devices", "all")

    for index in range(len(places)):  # real processes would wait for each other's entries
        join(index)
    assert [join(index) for index in range(len(places))] == gpus


TORCHRUN = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("gpus", "variables", "words"),
    [
        (0, TORCHRUN, ["no CUDA device"]),
        (1, TORCHRUN, ["a GPU of its own", "only 1"]),
        (2, {"WORLD_SIZE": "2"}, ["MASTER_PORT", "unset WORLD_SIZE"]),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_anybody_waits(
    tmp_path, monkeypatch, environment, gpus, variables, words
):
    environment |= variables
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "init_process_group", pytest.fail)
    Project(tmp_path).train("--device=cuda").assert_refused(*words)


def test_pytorchs_other_processes_outwait_a_long_validation(monkeypatch):
    options = {}
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, **x: options.update(x))
    for name in ("barrier", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, lambda: None)
    with Processes("torch", "cpu", 2).joined():
        assert options["timeout"].total_seconds() >= 24 * 3600
