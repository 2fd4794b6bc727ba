"""The workload of generating a fixed number of tokens, from ids to ids."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from triptych.benchmarking.contest import Runner, Seat, Workload
from triptych.benchmarking.models import Stored
from triptych.benchmarking.records import Kind, Race
from triptych.models.costs.formulas import decoding_flops, forward_flops
from triptych.models.generation.settings import GenerationSettings
from triptych.models.load import LoadedModel
from triptych_specs.config import TransformerConfig

Rows = list[list[int]]

# Fewer weights than this (64 MB in float32) may stay in a processor's caches between steps.
_CACHED_WEIGHTS = 16_000_000


@dataclass(frozen=True)
class Generation:
    model: Stored
    inputs: Rows
    new_tokens: int
    num_beams: int = 1

    def settings(self) -> GenerationSettings:
        """The checkpoint's special tokens and none of its rules, so that all do the same work."""
        source = self.model.source()
        own = source.settings()
        return GenerationSettings(
            num_beams=self.num_beams,
            min_new_tokens=self.new_tokens,
            max_new_tokens=self.new_tokens,
            # CTranslate2 bans the end token before the softmax, which changes the beams' scores.
            renormalize_logits=self.num_beams > 1,
            eos_token_ids=own.eos_token_ids,
            forced_bos_token_id=own.forced_bos_token_id,
            decoder_start_token_id=_start_token(own, source.config),
        )

    def runner(self, model: LoadedModel) -> Runner:
        model.settings = self.settings()
        call = partial(model.generate_tokens, self.inputs, batch_size=len(self.inputs))
        return Runner(call, model=model.model)


def generation_workload(title: str, task: Generation) -> Workload:
    reference = task.runner(task.model.load("numpy", "tuned", dtype="float64")).call()

    def error(rows: Rows) -> float:
        if list(map(len, rows)) != list(map(len, reference)):
            return math.inf
        return sum(row != right for row, right in zip(rows, reference, strict=True)) / len(rows)

    race = Race(
        name="generate",
        title=title,
        error_measure="the share of sequences with a token unlike tuned NumPy's in float64",
        tolerance=0,
        amount=len(task.inputs) * task.new_tokens,
        unit="new tokens",
        useful_flops=useful_flops(task),
        weights_read=weights_read(task),
    )
    return Workload(race, task, error, task.model.config, lambda x: np.equal(x, reference).mean())


def weights_read(task: Generation) -> int | None:
    """Each step reads the matrices that a token goes through once, however many rows it has."""
    # With no keys to attend to, one row's step is a multiply and an add for each of those weights.
    per_step = decoding_flops(task.model.config, 1, 0, 0) // 2
    return per_step * task.new_tokens if per_step > _CACHED_WEIGHTS else None


def useful_flops(task: Generation) -> int:
    """Reading each input once, then one cached step per beam for each further token."""
    config, total = task.model.config, 0
    for length in map(len, task.inputs):
        src_len, prompt_len = (length, 1) if config.has_encoder else (0, length)
        reading = forward_flops(config, 1, src_len, prompt_len)
        total += reading.total - reading.output + reading.output // prompt_len  # the last logits
        total += sum(
            decoding_flops(config, task.num_beams, src_len, prompt_len + step)
            for step in range(1, task.new_tokens)
        )
    return total


def build_generation(impl: str, kind: Kind, task: Generation, seat: Seat) -> Runner:
    return task.runner(task.model.load(impl, kind, seat.device))


def _start_token(settings: GenerationSettings, config: TransformerConfig) -> int:
    """Random weights come with none, and any token but padding will do for them."""
    if settings.decoder_start_token_id is not None:
        return settings.decoder_start_token_id
    return int(config.tgt_pad_id == 0)
