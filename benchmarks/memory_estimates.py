"""The estimates by which commands refuse work, against the peak memory of that work. Linux only.

    python -m benchmarks.memory_estimates [load] [compare] [train]

The estimate is the most that the work asks for, and the peak is what it adds from then on.
"""

import ctypes
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import triptych
from triptych.system import memory

WIDTHS = (512, 1024, 1536)
CORPUS = Path(__file__).with_name("data") / "captions.en"

_checks: list[tuple[int, int]] = []  # what was asked for, and what was held by then


def config_of(width: int) -> triptych.TransformerConfig:
    sizes = {"d_model": width, "d_ff": 3 * width, "num_heads": width // 64}
    return triptych.load_config("modern", **sizes, tgt_vocab_size=16_000)


def load(folder: Path, impl: str) -> None:
    with measuring(f"`load`, {impl}", folder):
        model = triptych.load(folder, impl)
    with measuring(f"`generate`, {impl}", folder):
        model.generate_tokens([range(256)] * 8, max_new_tokens=4)


def compare(folder: Path, _: str) -> None:
    with measuring("`compare`", folder):
        triptych.compare(folder)


def train(folder: Path, impl: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.txt")
        corpus.write_text(CORPUS.read_text("utf-8") * 50, "utf-8")
        short = {"steps": 2, "batch_tokens": 256, "validation_bytes": 500, "vocab_size": 300}
        short |= {"checkpoint_every": 1, "num_decoder_layers": 2}
        with measuring(f"`train`, {impl}", folder):
            triptych.train(
                Path(scratch, "run"), corpus=corpus, model=folder, impl=impl, overrides=short
            )


WORK = {load: ("torch", "flax", "numpy"), compare: ("all",), train: ("torch", "flax")}


@contextmanager
def measuring(label: str, folder: Path) -> Iterator[None]:
    _checks.clear()
    ctypes.CDLL(None).malloc_trim(0)  # or what earlier work has freed would hide the peak
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    yield
    estimate, held = max(_checks, key=lambda check: check[0])
    peak = _status("VmHWM") - held
    figures = f"{estimate / 1e6:,.0f} | {peak / 1e6:,.0f} | {estimate / peak:.2f}"
    print(f"| {label} | {folder.name} | {figures} |", flush=True)


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _note_checks() -> None:
    """Before the commands import it."""
    require = memory.require_memory

    def noting(needed: int, *advice: str) -> None:
        _checks.append((needed, _status("VmRSS")))
        require(needed, *advice)

    memory.require_memory = noting  # type: ignore[assignment]


def in_a_new_process(work: Callable[[Path, str], None], folder: Path, impl: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _note_checks) as pool:
        pool.submit(work, folder, impl).result()


def main(chosen: list[str]) -> None:
    print("| work | d_model | estimate, MB | measured, MB | ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(width)) for width in WIDTHS]
        for folder, width in zip(folders, WIDTHS, strict=True):
            triptych.save(triptych.load(config_of(width), "numpy", optimize=False), folder)
        for work, impls in WORK.items():
            for impl in impls if work.__name__ in chosen or not chosen else ():
                for folder in folders:
                    in_a_new_process(work, folder, impl)


if __name__ == "__main__":
    main(sys.argv[1:])
