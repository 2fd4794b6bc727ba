"""From arguments to a finished run. Bad input is refused before anything is written."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from triptych.generation.settings import GenerationSettings
from triptych.loading.sources import ModelName
from triptych.output.terminal import Progress, quiet
from triptych.sizing.needs import bytes_to_train
from triptych.system.memory import require_memory
from triptych.training.corpus import Corpus, encode_corpus, read_corpus
from triptych.training.folder import RunFolder
from triptych.training.initial import initial_weights
from triptych.training.loop import Loop
from triptych.training.packing import BatchShape, Packer, Position
from triptych.training.processes import find_processes
from triptych.training.recipe import Recipe, check_resumable, make_recipe
from triptych.training.result import TrainingResult
from triptych.training.snapshots import Snapshot
from triptych.training.state import TrainingState
from triptych.training.steps import check_trainable, trainer_class
from triptych.training.subwords import (
    END_ID,
    PAD_ID,
    SMALLEST_VOCABULARY,
    START_ID,
    train_tokenizer,
)
from triptych.training.toy import toy_corpora
from triptych.training.validation import Validator
from triptych_specs.counts import count_parameters
from triptych_specs.errors import InputError
from triptych_specs.scalars import with_python_numbers

File = str | os.PathLike[str]


@with_python_numbers
def train(
    out: File,
    *,
    src: File | None = None,
    tgt: File | None = None,
    val_src: File | None = None,
    val_tgt: File | None = None,
    impl: str = "torch",
    recipe: File | None = None,
    model: ModelName | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "cpu",
    coordinator: str | None = None,
    processes: int = 1,
    process_id: int = 0,
    progress: Progress = quiet,
) -> TrainingResult | None:
    """Train a translation model in the folder `out`; with no files, on the built-in toy task.

    `recipe` is "toy", "multi30k" (the default with files) or a TOML file. `model` replaces its
    architecture, and `overrides` replaces keys of either. To `resume`, `out` is enough. Of the
    processes of a data-parallel run, all but the first return None. See docs/training.md.
    """
    check_trainable(impl)
    if resume and overwrite:
        raise InputError("--resume keeps the run and --overwrite removes it: choose one")
    group = find_processes(impl, device, coordinator, processes, process_id)
    progress = progress if group.is_first else quiet
    folder = RunFolder(Path(out).expanduser())
    files = _all_or_none(src=src, tgt=tgt, val_src=val_src, val_tgt=val_tgt)

    if resume:
        last = _to_resume(folder, files, recipe, model, overrides or {})
        chosen, files = last.recipe, last.files
    else:
        folder.check_free(overwrite)
        last = None
        chosen = make_recipe(recipe or ("multi30k" if files else "toy"), model, overrides or {})
        _require_room(chosen, SMALLEST_VOCABULARY, BatchShape(0, 0, 0))  # before the text is read
    training, validation = _read_corpora(files)
    if last and training.digest() != last.digest:
        raise InputError(f"{training.name} are not the text that the run was started on")

    longest = min(chosen.longest_sentence, chosen.config().max_len)
    tokenizer = last.tokenizer if last else _learn_subwords(training, chosen, longest, progress)
    config = chosen.config(tokenizer.get_vocab_size())
    pairs = encode_corpus(training, tokenizer, longest)
    held_out = encode_corpus(validation, tokenizer, config.max_len)
    progress(f"training on {pairs.counts}")
    progress(f"validating on {held_out.counts}")
    generation = _generation(chosen, config.max_len, max(map(len, pairs.targets)))
    packer = Packer(pairs.sources, pairs.targets, chosen.batch_tokens, START_ID)
    own_rows = packer.shape.rows // group.count if device == "cpu" else 0  # else on the GPU
    _require_room(chosen, tokenizer.get_vocab_size(), packer.shape._replace(rows=own_rows))
    snapshot = last or _to_start(chosen, files, training, tokenizer)

    with ExitStack() as stack:
        stack.enter_context(group.joined())
        make_trainer = stack.enter_context(trainer_class(impl, chosen.dtype, device))
        trainer = make_trainer(config, snapshot.state, chosen.step_settings())
        if group.is_first:
            stack.enter_context(folder.writing())
            _open(folder, snapshot, generation, resume, overwrite)
        loop = Loop(
            snapshot,
            trainer,
            packer,
            Validator(held_out, chosen.batch_tokens),
            generation,
            group,
            folder if group.is_first else None,
            progress,
        )
        validated = loop.run()
    if validated is None:
        return None
    return TrainingResult(
        folder=folder.path,
        impl=impl,
        parameters=count_parameters(config).total,
        vocab_size=config.vocab_size("decoder"),
        training_pairs=pairs.counts,
        validation_pairs=held_out.counts,
        steps=chosen.steps,
        tokens=loop.snapshot.tokens,
        seconds=loop.snapshot.seconds,
        compilations=trainer.compilations,
        validation=validated,
    )


def _all_or_none(**files: File | None) -> list[str] | None:
    missing = [f"--{name.replace('_', '-')}" for name, file in files.items() if file is None]
    if len(missing) == len(files):
        return None
    if missing:
        raise InputError(f"training on files needs all four of them: give {', '.join(missing)} too")
    return [str(Path(file).expanduser().absolute()) for file in files.values() if file is not None]


def _read_corpora(files: list[str] | None) -> tuple[Corpus, Corpus]:
    if files is None:
        return toy_corpora()
    src, tgt, val_src, val_tgt = map(Path, files)
    return read_corpus(src, tgt), read_corpus(val_src, val_tgt)


def _require_room(recipe: Recipe, vocab_size: int, batch: BatchShape) -> None:
    needed = bytes_to_train(recipe.config(vocab_size), *batch, recipe.dtype)
    require_memory(needed, "use a smaller model, or lower batch_tokens")


def _learn_subwords(corpus: Corpus, recipe: Recipe, longest: int, progress: Progress) -> Tokenizer:
    progress("learning subwords")
    text = corpus.without_empty_pairs().without_endless_pairs(longest)
    return train_tokenizer(text.sources + text.targets, recipe.vocab_size)


def _to_start(
    recipe: Recipe, files: list[str] | None, training: Corpus, tokenizer: Tokenizer
) -> Snapshot:
    config = recipe.config(tokenizer.get_vocab_size())
    weights = initial_weights(config, recipe.seed, recipe.dtype, recipe.init_scale)
    state = TrainingState.start(weights)
    return Snapshot(recipe, files, training.digest(), tokenizer, state, Position())


def _to_resume(
    folder: RunFolder,
    files: list[str] | None,
    recipe: File | None,
    model: ModelName | None,
    overrides: Mapping[str, Any],
) -> Snapshot:
    """The last checkpoint. What is not given again is as it was."""
    last = folder.read()
    asked_for = make_recipe(recipe or last.recipe, model, overrides)
    check_resumable(last.recipe, asked_for)
    if asked_for.steps < last.state.step:
        raise InputError(f"steps is {asked_for.steps}, but the run is at step {last.state.step}")
    return replace(last, recipe=asked_for, files=files or last.files)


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


def _generation(recipe: Recipe, max_len: int, longest_target: int) -> GenerationSettings:
    """What `triptych generate` will do with the run, unless it is told otherwise."""
    return GenerationSettings(
        num_beams=recipe.num_beams,
        length_penalty=recipe.length_penalty,
        max_new_tokens=min(2 * longest_target, max_len - 1),
        decoder_start_token_id=START_ID,
        eos_token_ids=(END_ID,),
        suppress_tokens=(PAD_ID, START_ID),
    )
