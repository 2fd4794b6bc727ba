"""The training loop, written once for both frameworks."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from triptych.models.load import LoadedModel
from triptych.system.hardware import describe_hardware
from triptych.system.terminal import Progress
from triptych.training.folder import RunFolder
from triptych.training.processes import Processes
from triptych.training.result import Scores
from triptych.training.snapshots import Snapshot
from triptych.training.steps import Trainer, expert_loads, mean_loss
from triptych.training.stopping import Received, deferred_signals, stop
from triptych.training.task import Task
from triptych.training.trainers.routers import has_routers
from triptych_specs.errors import InputError
from triptych_specs.training import PackedBatch

_SECONDS_BETWEEN_REPORTS = 2


@dataclass
class Loop:
    """Takes a run from a snapshot to its last step. Without a folder it only does its share."""

    snapshot: Snapshot
    trainer: Trainer
    task: Task
    group: Processes
    folder: RunFolder | None
    progress: Progress
    loads: dict[str, list[float]] | None = None  # of the experts, at the last validation
    _received: Received = field(init=False)

    def run(self) -> Scores | None:
        with deferred_signals() as self._received:
            validation = self._report() if self._is_finished() else self._train()
        if self._received.number:  # after the last step, which is saved
            stop(self._received.number)
        return validation

    def _is_finished(self) -> bool:
        return self.snapshot.state.step == self.snapshot.recipe.steps

    def _report(self) -> Scores | None:
        """The metrics have the last validation already, unless a signal cut it short."""
        step = self.snapshot.state.step
        return self._validate(log=self.folder is not None and not self.folder.has_validation(step))

    def _train(self) -> Scores | None:
        start, recipe, validation = self.snapshot, self.snapshot.recipe, None
        if start.pretrained and start.state.step == 0:
            self._validate(log=False)  # so that one sees what the training has changed
        for step, standing in self._steps():
            validating = step % recipe.validate_every == 0 or step == recipe.steps
            saving = step % recipe.checkpoint_every == 0 or step == recipe.steps
            # A signal may reach one process alone, and all must stop at the same step.
            stopping = self.group.largest(self._received.number)
            if not (validating or saving or stopping):
                continue
            self._check_weights(step)
            self.snapshot = replace(start, state=self.trainer.state(), **standing)
            try:
                validation = self._validate() if validating and not stopping else None
            finally:  # a validation that fails costs no training
                if self.folder and (saving or stopping):
                    self.folder.save(self.snapshot, self.task.generation)
            if stopping:
                stop(stopping)
        return validation

    def _steps(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Take and report each step that is left. Yields it, and what it changes in a snapshot."""
        start, recipe = self.snapshot, self.snapshot.recipe
        batches = self.task.batches.shuffled(recipe.seed, start.position)
        seconds, tokens, reported = start.seconds, start.tokens, -math.inf
        impl = self.group.impl
        first_line = {"impl": impl, "hardware": describe_hardware(impl, self.group.device)}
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
        loss = self._loss(self.task.held_out[0])
        if not math.isfinite(loss):
            self._diverge(step, loss)

    def _validate(self, log: bool = True) -> Scores | None:
        """None in all processes but the first, and if a signal comes meanwhile."""
        step = self.snapshot.state.step
        self.progress(f"step {step:,}: validating")
        loss = mean_loss(self._loss, self.task.held_out)  # every process takes its share
        if has_routers(self.snapshot.config):
            self.loads = expert_loads(self.trainer, self.task.held_out)
        if self.folder is None:
            return None
        texts = []
        for text in self.task.generate(self._model_for_generating()):
            if self._received.number:  # whoever sends SIGTERM does not wait long
                return None
            texts.append(text)
        scores = self.task.score(loss, texts)
        self.progress(f"step {step:,}: {scores}")
        if log:
            loads = {"expert_loads": self.loads} if self.loads else {}
            self._log(step, **scores.metrics(), **loads)
        return scores

    def _loss(self, batch: PackedBatch) -> float:
        return self.trainer.loss(batch, self.task.smooths_validation)

    def _model_for_generating(self) -> LoadedModel:
        """On the CPU it is NumPy's, which judges both frameworks alike and compiles nothing."""
        now, device = self.snapshot, self.group.device
        impl = "numpy" if device == "cpu" else self.group.impl
        return LoadedModel.from_weights(
            now.config, now.state.weights, now.tokenizer, self.task.generation, impl, device
        )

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


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
