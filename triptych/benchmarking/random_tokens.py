"""Our three implementations of a model, on a batch of random tokens."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from triptych.benchmarking.contest import Contestant, Workload
from triptych.benchmarking.forward import build_forward, forward_workload
from triptych.benchmarking.generating import Generation, build_generation, generation_workload
from triptych.benchmarking.models import Stored, ours
from triptych.benchmarking.sweeps import Point, spell
from triptych.benchmarking.training import TRAINERS, Training, training_workload
from triptych.models.costs.needs import bytes_to_bench, bytes_to_decode, bytes_to_train
from triptych.models.generation.settings import GenerationSettings
from triptych.models.running.batches import random_batch
from triptych.models.sources import Source
from triptych.system.config_files import make_config
from triptych.system.memory import require_memory
from triptych.verify.compare.objective import with_labels
from triptych_specs.errors import InputError, first_few, require_at_least
from triptych_specs.shapes import choose_lengths

_DEFAULT_LENGTH = 32


@dataclass(frozen=True)
class RandomTokens:
    """A forward pass; with `new_tokens`, generating; or with `train`, a training step."""

    source: Source
    batch_size: int = 8
    src_len: int | None = None
    tgt_len: int | None = None
    padded: bool = False
    new_tokens: int | None = None
    num_beams: int = 1
    train: bool = False
    seed: int = 0

    def contestants(self) -> list[Contestant]:
        if self.train:
            return TRAINERS
        if self.new_tokens is None:
            return ours(build_forward, "written", "compiled", "tuned", "bfloat16")
        return ours(build_generation, "written", "tuned", "bfloat16")

    def at(self, point: Point, contestants: list[Contestant]) -> Self:
        """A model of another size has random weights, and a wider one a wider feed-forward."""
        config, fields = self.source.config, dict(point)
        job = replace(self, batch_size=fields.pop("batch", self.batch_size))
        if length := fields.pop("length", None):
            is_generated = self.new_tokens is not None and config.has_encoder
            job = replace(job, src_len=length, tgt_len=self.tgt_len if is_generated else length)
        if changed := spell(fields):
            if width := fields.pop("width", None):
                fields = {"d_model": width, "d_ff": config.d_ff * width // config.d_model} | fields
            name = f"{self.source.name}, {changed}"
            job = replace(job, source=Source(name, make_config(dict(config) | fields)))
        job._check(contestants)
        return job

    def _check(self, contestants: list[Contestant]) -> None:
        """Refuse what cannot run, before anything has."""
        config, rows, beams = self.source.config, self.batch_size, self.num_beams
        require_at_least(1, batch_size=rows, new_tokens=self.new_tokens, num_beams=beams)
        require_at_least(0, seed=self.seed)
        if all(one.unsupported(config) for one in contestants):
            lacks = first_few(contestants[0].unsupported(config))
            raise InputError(f"{contestants[0].label} does not support {lacks}")
        if self.train and config.num_labels:
            raise InputError("training runs no task head: to time the rest, set task_head=states")
        src_len, tgt_len = self._lengths()
        needed = bytes_to_bench(config, rows * beams, src_len, tgt_len, len(contestants))
        if self.new_tokens is not None:
            self._check_generation(self.new_tokens, 1 if config.has_encoder else tgt_len)
            sizes = rows, beams, src_len, tgt_len + self.new_tokens
            needed += bytes_to_decode(config, *sizes, "float64")
        elif beams != 1:
            raise InputError("num_beams is for generating: give new_tokens too")
        elif self.train:
            needed += len(contestants) * bytes_to_train(config, rows, src_len, tgt_len, "float32")
        require_memory(needed)

    def workload(self, scratch: Path) -> Workload:
        config, stored = self.source.config, Stored.of(self.source, scratch, self.seed)
        batch = random_batch(config, self.batch_size, *self._lengths(), self.seed, self.padded)
        sides = [side for side in ("src", "tgt") if side in batch.arguments]
        sides = sides if self.new_tokens is None else sides[:1]
        lengths = " + ".join(str(batch.arguments[side].shape[1]) for side in sides)
        size = f"batch {self.batch_size} × length {lengths}" + ", padded" * self.padded
        name = self.source.name
        if self.train:
            batches = [with_labels(config, batch)]
            task = Training(stored, batches, batches)
            return training_workload(f"{name}, training step, {size}", task)
        if self.new_tokens is None:
            return forward_workload(f"{name}, forward, {size}", stored, batch)
        rows = zip(batch.arguments[sides[0]], getattr(batch, f"{sides[0]}_padding"), strict=True)
        inputs = [ids[~padding].tolist() for ids, padding in rows]
        search = "greedy" if self.num_beams == 1 else f"{self.num_beams} beams"
        title = f"{name}, {search}, {size}, {self.new_tokens} new tokens"
        return generation_workload(
            title, Generation(stored, inputs, self.new_tokens, self.num_beams)
        )

    def _lengths(self) -> tuple[int, int]:
        return choose_lengths(
            self.source.config, self.src_len, self.tgt_len, *[_DEFAULT_LENGTH] * 2
        )

    def _check_generation(self, new_tokens: int, prompt_len: int) -> None:
        config = self.source.config
        GenerationSettings(num_beams=self.num_beams)
        if self.train:
            raise InputError("train times a step: leave new_tokens out")
        if not config.predicts_tokens:
            raise InputError(
                "new_tokens was given, but this model has no decoder that predicts tokens"
            )
        if config.has_encoder and self.tgt_len is not None:
            raise InputError("new_tokens decides the target's length: leave tgt_len out")
        if prompt_len + new_tokens > config.max_len:
            raise InputError(
                f"{new_tokens} new tokens after {prompt_len} do not fit in max_len {config.max_len}"
            )
