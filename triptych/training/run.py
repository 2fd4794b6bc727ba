"""From arguments to a finished run. Bad input is refused before anything is written."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from triptych.models.generation.settings import GenerationSettings
from triptych.models.sources import ModelName
from triptych.system.terminal import Progress, quiet
from triptych.training.folder import RunFolder
from triptych.training.loop import Loop
from triptych.training.processes import find_processes
from triptych.training.result import TrainingResult
from triptych.training.snapshots import Snapshot
from triptych.training.starting_point import (
    File,
    Request,
    require_training_memory,
    resumed,
    started,
)
from triptych.training.steps import check_trainable, trainer_class
from triptych_specs.counts import count_parameters
from triptych_specs.errors import InputError
from triptych_specs.scalars import with_python_numbers


@with_python_numbers
def train(
    out: File,
    *,
    corpus: File | None = None,
    src: File | None = None,
    tgt: File | None = None,
    val_src: File | None = None,
    val_tgt: File | None = None,
    impl: str = "torch",
    recipe: File | None = None,
    model: ModelName | None = None,
    start_from: File | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "cpu",
    coordinator: str | None = None,
    processes: int = 1,
    process_id: int = 0,
    progress: Progress = quiet,
) -> TrainingResult | None:
    """Train, in the folder `out`, a language model on `corpus` or a translator on four files.

    With no files it learns the built-in toy task. `recipe` is a shipped one's name or a TOML file.
    `model` replaces its architecture, `start_from` does so with a checkpoint's weights and
    tokenizer, and `overrides` replaces keys of either. To `resume`, `out` is enough. Of the
    processes of a data-parallel run, all but the first return None. See docs/training.md.
    """
    check_trainable(impl)
    if resume and overwrite:
        raise InputError("--resume keeps the run and --overwrite removes it: choose one")
    group = find_processes(impl, device, coordinator, processes, process_id)
    progress = progress if group.is_first else quiet
    folder = RunFolder(Path(out).expanduser())
    pairs = {"--src": src, "--tgt": tgt, "--val-src": val_src, "--val-tgt": val_tgt}
    request = Request(corpus, pairs, recipe, model, start_from, overrides or {})

    if resume:
        snapshot, text = resumed(request, folder.read())
    else:
        folder.check_free(overwrite)
        snapshot, text = started(request, progress)
    chosen, config, task = snapshot.recipe, snapshot.config, text.task(snapshot)
    for verb, counts in zip(("training", "validating"), task.counts.values(), strict=True):
        progress(f"{verb} on {counts}")
    rows, *widths = task.batches.shape
    if chosen.micro_batches > rows:
        raise InputError(f"micro_batches is {chosen.micro_batches}, but a batch has {rows} rows")
    if device == "cpu":  # otherwise a batch is on the GPU
        at_once = math.ceil(rows / group.count / chosen.micro_batches)
        require_training_memory(config, chosen.dtype, at_once, *widths)

    with ExitStack() as stack:
        stack.enter_context(group.joined())
        make_trainer = stack.enter_context(trainer_class(impl, chosen.dtype, device))
        trainer = make_trainer(config, snapshot.state, chosen.step_settings())
        if group.is_first:
            stack.enter_context(folder.writing())
            _open(folder, snapshot, task.generation, resume, overwrite)
        loop = Loop(snapshot, trainer, task, group, folder if group.is_first else None, progress)
        scores = loop.run()
    if scores is None:
        return None
    return TrainingResult(
        folder=folder.path,
        impl=impl,
        parameters=count_parameters(config).total,
        vocab_size=config.vocab_size("decoder"),
        steps=chosen.steps,
        tokens=loop.snapshot.tokens,
        seconds=loop.snapshot.seconds,
        compilations=trainer.compilations,
        validation=scores,
        expert_loads=loop.loads,
        **task.counts,
    )


def _open(
    folder: RunFolder,
    first: Snapshot,
    generation: GenerationSettings,
    resume: bool,
    overwrite: bool,
) -> None:
    """Make the folder hold the run up to `first`. Look again: it was not locked the first time."""
    if resume:
        folder.amend(first, generation)
    else:
        folder.check_free(overwrite)
        folder.save(first, generation)
    folder.rewind(first.state.step)
