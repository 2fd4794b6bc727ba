"""Two processes on loopback reach the weights of one."""

import ipaddress
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch.distributed

from tests.support import ROOT
from tests.training.support import assert_same_run, latest, losses
from triptych.system.hardware import usable_cores
from triptych.training.corpus import Corpus, encode_corpus
from triptych.training.folder import RunFolder
from triptych.training.packing import Packer, Position

LOOPBACK = "127.0.0.1"
THRIFTY = {"OMP_NUM_THREADS": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def is_loopback(address):
    address = ipaddress.ip_address(address.partition("%")[0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def run_together(project, arguments, environments, meanwhile=lambda _: None, status=0):
    """Start a process for each, see where they listen, and return what they print."""
    command, listening, processes = [sys.executable, "-m", "triptych"], set(), []
    try:
        for more, environment in zip(arguments, environments, strict=True):
            environment = os.environ | environment | THRIFTY
            options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE}
            processes.append(psutil.Popen([*command, *project.arguments(*more)], **options))
        while None in (statuses := [process.poll() for process in processes]):
            assert set(statuses) <= {None, status}
            for process in processes:
                with suppress(psutil.Error):
                    found = process.net_connections()
                    listening |= {c.laddr.ip for c in found if c.status == psutil.CONN_LISTEN}
            meanwhile(processes)
            time.sleep(0.02)
        assert statuses == [status, status]
        assert listening, "no listener was seen, so nothing is known about where they listen"
        assert all(map(is_loopback, listening))
        return [process.communicate()[0] for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                process.kill()


def test_the_shards_of_these_tests_hold_unequal_numbers_of_tokens(project, unbroken):
    tokenizer = RunFolder(unbroken).read().tokenizer
    pairs = encode_corpus(Corpus("", project.lines["src"], project.lines["tgt"]), tokenizer, 32)
    batch, _ = next(Packer(pairs.sources, pairs.targets, 180, 1).shuffled(0, Position()))
    assert len(batch.labels) % 2, "an odd number of rows, so that one shard gets a row of padding"
    first, second = (batch.divisible_by(2).tgt.sentences > 0).reshape(2, -1).sum(axis=1)
    assert first != second


@pytest.fixture
def ranks():
    # torchrun's store listens on every interface, so the test plays its part: it hosts the store,
    # on loopback, and gives each process the environment that torchrun would.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    common = {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    yield [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


@pytest.mark.slow
def test_sigterm_to_one_process_stops_all_at_a_saved_step(project, ranks):
    run = project.path / "run"

    def terminate_the_second(processes):
        if not terminated and any(file.stat().st_size for file in run.glob("metrics.jsonl")):
            terminated.append(processes[1].terminate())

    terminated, endless = [], ["--steps=1000000", "--set=checkpoint_every=1000000"]
    run_together(project, [endless, endless], ranks, terminate_the_second, status=143)
    assert latest(run).name == f"step-{len(losses(run)):07}"


def test_distributed_data_parallel_reaches_the_weights_of_one_process(project, unbroken, ranks):
    first, second = run_together(project, [[], []], ranks)
    assert b"bleu" in first
    assert not second
    assert_same_run(project.path / "run", unbroken, tolerance=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("fixtures", [("project", "unbroken"), ("language", "unbroken_language")])
def test_jax_distributed_reaches_the_weights_of_one_process(request, fixtures):
    project, unbroken = map(request.getfixturevalue, fixtures)
    if not all(is_loopback(x[4][0]) for x in socket.getaddrinfo(socket.gethostname(), None)):
        pytest.skip(
            "JAX's CPU collectives listen on the host name's address, which is not loopback"
        )
    with socket.create_server((LOOPBACK, 0)) as probe:
        address = f"{LOOPBACK}:{probe.getsockname()[1]}"
    common = ["--impl=flax", f"--coordinator={address}", "--processes=2"]
    first, _ = run_together(project, [[*common, f"--process-id={n}"] for n in "01"], [{}, {}])
    assert b"tokens_per_second" in first
    assert_same_run(project.path / "run", unbroken, tolerance=1e-10)


@pytest.mark.slow
def test_two_processes_train_a_language_model_in_micro_batches(language, unbroken_language, ranks):
    first, _ = run_together(language, [[], []], ranks)
    assert b"bits_per_byte" in first
    assert_same_run(language.path / "run", unbroken_language, tolerance=1e-10)


@pytest.mark.skipif(len(usable_cores()) < 2, reason="one core is not shared out")
def test_flax_alone_takes_two_cpu_devices_and_reaches_the_weights_of_one(project, unbroken):
    code = (
        "import atexit, jax, runpy; atexit.register(lambda: print(jax.device_count()));"
        "runpy.run_module('triptych', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, *project.arguments("--impl=flax")]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | THRIFTY, text=True)
    assert printed.split()[-1] == "2"
    assert_same_run(project.path / "run", unbroken, tolerance=1e-10)
