"""The training loop, written once for both frameworks."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from triptych.generation.settings import GenerationSettings
from triptych.output.terminal import Progress
from triptych.system.hardware import describe_hardware
from triptych.training.folder import RunFolder, Snapshot
from triptych.training.packing import Packer
from triptych.training.result import Validation
from triptych.training.steps import Trainer
from triptych.training.validation import Validator, corpus_bleu
from triptych_specs.errors import InputError

_SECONDS_BETWEEN_REPORTS = 2


@dataclass
class Loop:
    """Takes a run from a snapshot to its last step. Without a folder it only does its share."""

    snapshot: Snapshot
    trainer: Trainer
    packer: Packer
    validator: Validator
    generation: GenerationSettings
    impl: str
    device: str
    folder: RunFolder | None
    progress: Progress
    alone: bool  # no other process takes part

    def run(self) -> Validation | None:
        start, recipe = self.snapshot, self.snapshot.recipe
        if start.state.step == recipe.steps:
            return self._validate()  # for the report alone: the metrics have it
        validation = None
        with _deferred_interrupt() as interrupted:
            for step, standing in self._steps():
                validating = step % recipe.validate_every == 0 or step == recipe.steps
                saving = step % recipe.checkpoint_every == 0 or step == recipe.steps
                if not (validating or saving or interrupted.is_set()):
                    continue
                # The loss takes every process, and a Ctrl-C may have reached only this one.
                if validating or saving or self.alone:
                    self._check_weights(step)
                self.snapshot = replace(start, state=self.trainer.state(), **standing)
                if validating and (validation := self._validate()):
                    self._log(step, **validation.metrics())
                stopping = interrupted.is_set()
                if self.folder and (saving or stopping):
                    self.folder.save(self.snapshot, self.generation)
                if stopping:
                    raise KeyboardInterrupt
        return validation

    def _steps(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Take and report each step that is left. Yields it, and what it changes in a snapshot."""
        start, recipe = self.snapshot, self.snapshot.recipe
        batches = self.packer.shuffled(recipe.seed, start.position)
        seconds, tokens, reported = start.seconds, start.tokens, -math.inf
        first_line = {"impl": self.impl, "hardware": describe_hardware(self.impl, self.device)}
        for step in range(start.state.step + 1, recipe.steps + 1):
            began, rate = time.perf_counter(), recipe.rate(step)
            batch, position = next(batches)
            loss = self.trainer.step(batch, rate)
            if not math.isfinite(loss):
                self._diverge(step, loss)
            seconds, tokens = seconds + time.perf_counter() - began, tokens + batch.num_tokens
            epoch, so_far = position.epoch + 1, {"tokens": tokens, "seconds": seconds}
            self._log(step, epoch=epoch, loss=loss, learning_rate=rate, **so_far, **first_line)
            first_line = {}
            if seconds >= reported + _SECONDS_BETWEEN_REPORTS:
                reported, left = seconds, (recipe.steps - step) * seconds / step
                self.progress(
                    f"step {step:,} of {recipe.steps:,}, epoch {epoch}: loss {loss:.3f}, "
                    f"{tokens / seconds:,.0f} tokens a second, {_duration(left)} left"
                )
            yield step, {"position": position, **so_far}

    def _check_weights(self, step: int) -> None:
        """A step's loss is from before its update, so it cannot vouch for the weights after it."""
        loss = self.trainer.loss(self.validator.batches[0])
        if not math.isfinite(loss):
            self._diverge(step, loss)

    def _validate(self) -> Validation | None:
        step, text = self.snapshot.state.step, self.validator.text
        self.progress(f"step {step:,}: validating")
        loss = self.validator.loss(self.trainer)
        if self.folder is None:
            return None
        translations = self.validator.translate(
            self.snapshot, self.generation, self.impl, self.device
        )
        bleu = corpus_bleu(translations, text.targets)
        self.progress(f"step {step:,}: validation loss {loss:.3f}, BLEU {bleu.score:.1f}")
        example = {
            "source": text.sources[0],
            "translation": translations[0],
            "reference": text.targets[0],
        }
        return Validation(loss, bleu.score, bleu.signature, example)

    def _log(self, step: int, **values: Any) -> None:
        if self.folder:
            self.folder.log({"step": step, **values})

    def _diverge(self, step: int, loss: float) -> NoReturn:
        kept = (
            f"; the last good checkpoint is {self.folder.checkpoints()[-1]}" if self.folder else ""
        )
        raise InputError(
            f"the loss is not finite ({loss}) at step {step}: lower learning_rate{kept}"
        )


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the step can end and be saved. A second is usual."""
    interrupted = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted  # Ctrl-C is somebody else's
        return

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
