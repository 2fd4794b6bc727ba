"""Decoding alone: given tokens, one at a time, after a context that is not timed."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from benchmarks.peers.forward import load_exported
from triptych.benchmarking.contest import Contestant, Runner, Seat, Workload
from triptych.benchmarking.forward import forward_workload
from triptych.benchmarking.models import Stored, ours
from triptych.benchmarking.records import Kind
from triptych.models.generation.beam_cache import BeamCache
from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Batch, Ids, random_batch

Cache = TypeVar("Cache")


@dataclass(frozen=True)
class Decoding:
    model: Stored
    tokens: Ids  # one row: the context, and then a token for each step
    context: int

    def runner(
        self, model: object, cache: Cache, read: Callable[[Cache, slice], HostArray], seat: Seat
    ) -> Runner:
        """`read` takes some of the tokens in, and returns the logits after the last."""
        with seat.untimed():
            read(cache, slice(self.context))

        def call() -> list[HostArray]:
            with seat.untimed():
                own = copy.deepcopy(cache, {id(model): model})
            return [read(own, slice(n, n + 1)) for n in range(self.context, self.tokens.size)]

        return Runner(call, np.concatenate, model)


def decoding_workload(title: str, model: Stored, context: int, steps: int) -> Workload:
    """The reference is a forward pass, whose logits for the context are disregarded."""
    arguments = random_batch(model.config, 1, 0, context + steps).arguments
    ignored = np.arange(context + steps)[None] < context
    whole = forward_workload(title, model, Batch(arguments, tgt_padding=ignored), exact="tuned")
    whole.race.unit, whole.race.useful_flops = "new tokens", None
    task = Decoding(model, arguments["tgt"], context)
    return Workload(whole.race, task, whole.error, model.config)


def _build_ours(impl: str, kind: Kind, task: Decoding, seat: Seat) -> Runner:
    backend, length = seat.backend(impl), task.tokens.size
    model = task.model.load(impl, kind, seat.device).model
    arrays = task.tokens, np.arange(length)[None], np.zeros((1, length), bool)

    def read(cache: BeamCache, part: slice) -> HostArray:
        return cache.step(*(array[:, part] for array in arrays))

    return task.runner(
        model, BeamCache(backend, model, 1, length, prompt_length=length), read, seat
    )


def _build_transformers(task: Decoding, seat: Seat) -> Runner:
    import torch
    from transformers import DynamicCache

    backend, model = seat.backend("torch"), load_exported(task.model, seat)
    seat.for_life.enter_context(torch.inference_mode())
    step = partial(model, use_cache=True, logits_to_keep=1)

    def read(cache: DynamicCache, part: slice) -> HostArray:
        output = step(backend.array(task.tokens[:, part]), past_key_values=cache)
        return backend.numpy(output.logits[:, -1])

    return task.runner(model, DynamicCache(config=model.config), read, seat)


CONTESTANTS = [
    *ours(_build_ours, "tuned"),
    Contestant(
        "transformers", "transformers", "peer", _build_transformers, ("torch", "transformers")
    ),
]
