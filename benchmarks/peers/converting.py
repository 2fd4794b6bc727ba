"""A checkpoint in a peer's own format, made once for all of a command's workloads and runs."""

import subprocess
import sys
from pathlib import Path

from triptych.benchmarking.contest import Seat

_CHECKOUT = Path(__file__).parents[2]


def converted(model: str, seat: Seat, converter: str, *options: str) -> Path:
    """Run a module with `--model` and `--output_dir`, in a process whose memory is nobody's."""
    folder = seat.scratch / f"{converter}-{model.replace('/', '-')}"
    with seat.untimed():
        if not folder.exists():
            unfinished = Path(f"{folder}.unfinished")
            paths = "--model", model, "--output_dir", str(unfinished)
            command = [sys.executable, "-m", converter, *paths, *options]
            done = subprocess.run(command, capture_output=True, text=True, cwd=_CHECKOUT)
            if done.returncode:
                raise RuntimeError(f"cannot convert: {done.stderr.strip().splitlines()[-1:]}")
            unfinished.rename(folder)
    return folder
