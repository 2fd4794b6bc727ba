"""Contestants that behave or misbehave in known ways. The right answer is 1."""

import os
import signal
import time
from functools import partial
from types import SimpleNamespace

from triptych.benchmarking.contest import Contestant, Runner


def build(behaviour, log, seat):
    def call():
        with log.open("a") as file:
            cores = len(os.sched_getaffinity(0))
            settings = os.environ["OMP_NUM_THREADS"], os.environ.get("OPENBLAS_CORETYPE")
            print(behaviour, os.getpid(), cores, *settings, file=file)
        if behaviour == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if behaviour == "hangs":
            time.sleep(600)
        if behaviour == "hungry":
            return float(len(b"x" * 200_000_000) > 0)
        return {"wrong": 1.5, "rounded": 1.25, "nan": float("nan")}.get(behaviour, 1.0)

    print("noise on standard output")
    if behaviour == "raises":
        raise ValueError("no such layer\nand a second line")
    return Runner(call, model=SimpleNamespace(share_in_16_bits=0.75) if behaviour == "right" else 0)


def fake(behaviour, kind="peer", imports=(), **options):
    return Contestant(behaviour, behaviour, kind, partial(build, behaviour), imports, **options)
