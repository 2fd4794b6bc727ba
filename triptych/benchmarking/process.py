"""The parent's end of a contestant's process."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from triptych.benchmarking.records import Status
from triptych.system.hardware import PREALLOCATE, THREAD_COUNTS

# The first two pin NumPy to a kernel that may be old; the third would keep idle threads spinning.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_WAIT_POLICY")


class Withdrawn(Exception):
    """A contestant can go no further."""

    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


def environment(threads: int) -> dict[str, str]:
    """The variables that every contestant runs under."""
    inherited = {key: value for key, value in os.environ.items() if key not in _HANDICAPS}
    return inherited | {
        **dict.fromkeys(THREAD_COUNTS, str(threads)),
        "HF_HUB_OFFLINE": "1",  # the parent has fetched whatever is needed
        PREALLOCATE: "false",  # the contestants share one GPU
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # a first call includes compiling
        "NVIDIA_TF32_OVERRIDE": "0",
    }


class Process:
    def __init__(self, cores: Sequence[int]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        script = Path(__file__).with_name("worker.py")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment(len(cores)),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        self.send((sys.path, cores))

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` will say why it has gone
            self._connection.send_bytes(pickle.dumps(message))

    def ask(self, message: object, seconds: float) -> Any:
        self.send(message)
        return self.receive(seconds)

    def receive(self, seconds: float) -> Any:
        if not self._connection.poll(seconds):
            raise Withdrawn("too slow", f"no answer within {seconds:g} s")
        try:
            status, answer = self._connection.recv()
        except (EOFError, OSError):
            raise Withdrawn("failed", self._cause_of_death()) from None
        if status != "ok":
            raise Withdrawn(status, answer)
        return answer

    def close(self) -> None:
        if self._process.poll() is None:
            # A compiler may have started processes of its own.
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        if code == -signal.SIGKILL:
            return "killed, as when memory runs out"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ": ".join([str(ending), *last_words])
