"""`report`: run a model in all three implementations, and write the page."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.benchmarking import load_results
from triptych.models.running.backends import LABELS
from triptych.models.sources import ModelName, resolve
from triptych.page.concepts import CONCEPTS
from triptych.page.evidence import Evidence, gather
from triptych.page.grids import MOST_TOKENS, Attention, label_tokens
from triptych.page.miniature import train_miniature
from triptych.page.page import render
from triptych.page.runs import read_run
from triptych.system.atomic import replace_file
from triptych.system.display import Displayable
from triptych.system.terminal import Progress, format_bytes, printable, quiet, table
from triptych.verify.compare import Comparison
from triptych.verify.compare.compare import DEFAULT_TEXTS, choose_batch, compare_forward
from triptych.verify.compare.forward import Trace
from triptych_specs.errors import InputError
from triptych_specs.scalars import with_python_numbers

File = str | os.PathLike[str]

# The start and the end that every report has had.
_A_REPORT = re.compile(
    rb"\s*<!doctype html>.{0,500}?<title>[^<]* \xc2\xb7 Triptych</title>"
    rb".*<footer>\s*Written by <code>triptych report</code> on ",
    re.DOTALL,
)


@dataclass(frozen=True, repr=False)
class Report(Displayable):
    path: Path
    size: int  # in bytes
    ok: bool
    comparison: Comparison
    evidence: dict[str, Evidence]  # by concept

    def to_dict(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "path": str(self.path),
            "bytes": self.size,
            "model": self.comparison.name,
            "concepts": {name: asdict(evidence) for name, evidence in self.evidence.items()},
        }

    def __rich__(self) -> RenderableType:
        concepts = table("", *LABELS.values())
        for name, evidence in self.evidence.items():
            findings = map(evidence.findings.get, LABELS)
            figures = (Text(x.figure, "" if x.ok else "bold red") if x else "" for x in findings)
            if evidence.findings:
                concepts.add_row(name, *figures)
        verdict = ("All three agree.", "bold green") if self.ok else ("They disagree.", "bold red")
        written = f" Wrote {printable(str(self.path))} ({format_bytes(self.size)})."
        return Group(Text.assemble(verdict, written, "\n"), concepts)


@with_python_numbers
def report(
    model: ModelName = "base",
    output: File = "report.html",
    *,
    text: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    benchmarks: File | Sequence[File] = (),
    training: File | Sequence[File] = (),
    dtype: str = "float32",
    seed: int = 0,
    device: str = "cpu",
    overrides: Mapping[str, object] | None = None,
    progress: Progress = quiet,
) -> Report:
    """Write one self-contained page: the three sources side by side, and how well they agree.

    The model runs as in `compare`, and the attention maps are those of the first `text`.
    `benchmarks` (JSON files) and `training` (run folders) each add a section. The page is written
    even if the implementations disagree, and then says so. See docs/report.md.
    """
    path = Path(output).expanduser()
    check_output(path)
    results = [load_results(file) for file in _paths(benchmarks)]
    runs = [read_run(folder) for folder in _paths(training)]
    source = resolve(model, overrides)
    batch, tokenizer = choose_batch(source, text, target, dtype, seed)
    texts = [text] if isinstance(text, str) else list(text or DEFAULT_TEXTS) if tokenizer else []
    attention: Attention = {}

    def keep_attention(trace: Trace) -> None:
        for step, value in trace.items():
            if step.endswith(".weights"):
                attention[step] = value[0, :, :MOST_TOKENS, :MOST_TOKENS].copy()

    comparison = compare_forward(
        source, batch, tokenizer, dtype, seed, device, progress, keep_attention
    )
    trained = train_miniature(source.config, seed, device, progress)
    evidence = {name: gather(x, comparison, batch, trained) for name, x in CONCEPTS.items()}
    ok = comparison.ok and all(x.ok for x in evidence.values())

    progress("Writing the page")
    run = {"texts": texts, "labels": label_tokens(batch, source.tokenizer), "device": device}
    found = {"ok": ok, "evidence": evidence, "weights": attention}
    page = render(comparison, batch, **run, **found, benchmarks=results, runs=runs).encode()
    check_output(path)  # again, since the models may have run for minutes
    replace_file(path, page)
    return Report(path, len(page), ok, comparison, evidence)


def _paths(files: File | Sequence[File]) -> list[Path]:
    several = [files] if isinstance(files, str | os.PathLike) else files
    return [Path(file).expanduser() for file in several]


def check_output(
    path: Path, suffixes: Sequence[str] = (".html", ".htm"), ours: re.Pattern[bytes] = _A_REPORT
) -> None:
    """Refuse now what would otherwise fail after the models have run, or destroy a user's page."""
    if path.suffix.lower() not in suffixes:
        named = " or ".join(suffixes[:-1])
        raise InputError(f"the output must be named {named}, not {str(path)!r}")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
        raise InputError(f"cannot write {path}: it is a folder")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: {path.parent} is not a folder that can be written")
    try:
        content = path.read_bytes() if path.is_file() else None
        is_lost = path.exists() and content != b"" and not ours.match(content or b"")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    if is_lost:
        raise InputError(
            f"{path} would be lost, and is not a report of Triptych's: "
            "move it, or choose another output"
        )
