"""What a language model's config says about the ids that it takes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from triptych.models.running.batches import Ids
from triptych.verify.diff.inputs import own_config, parameters_of
from triptych.verify.user_models.arrays import is_a
from triptych.verify.user_models.subjects import Subject

_LIMITS = ("max_len", "max_position_embeddings", "n_positions")
_THRESHOLDS = (
    *("window", "window_size", "chunk_size", "max_distance", "floor_scale", "index_topk"),
    *("original_len", "original_max_position_embeddings"),
)


@dataclass(frozen=True)
class Language:
    tokens: Ids  # all but the special ones
    pad: int
    stacks: int
    longest: int
    thresholds: list[int]  # the lengths past which it computes something else
    longest_cached: int  # past this, the rotation depends on the length, and no cache can follow

    def ids(self, rows: int, length: int) -> list[Ids]:
        """For each stack."""
        shape = self.stacks, rows, min(length, self.longest)
        return list(np.random.default_rng(length).choice(self.tokens, shape))


def language_of(subject: Subject) -> Language | None:
    """That of one of our models, or of one of transformers' that reads text."""
    model = subject.model
    if config := own_config(subject):
        unused = "" if config.positions == "relative" else "relative_max_distance"
        settings, stacks = [(key, x) for key, x in config if key != unused], len(config.stacks)
        size = min(map(config.vocab_size, config.stacks))
    elif is_a(model, "transformers", "PreTrainedModel") and "input_ids" in parameters_of(subject):
        settings = list(_flat(model.config.to_dict()))
        stacks = 2 if ("is_encoder_decoder", True) in settings else 1
        size = model.get_input_embeddings().weight.shape[0]
    else:
        return None

    def numbers(*endings: str) -> list[int]:
        return [x for key, x in settings if key.endswith(endings) and type(x) is int and x >= 0]

    limits = [x for key, x in settings if key in _LIMITS and isinstance(x, int) and x > 0]
    longest = cached = min(limits, default=10**9)
    # YaRN is the same at every length, unless queries grow past its original context, as Mistral's.
    is_yarn = ("rope_type", "yarn") in settings or ("rotary_scaling", "yarn") in settings
    is_steady = is_yarn and not dict(settings).get("llama_4_scaling_beta")
    endings = _THRESHOLDS[:-2] if is_steady else _THRESHOLDS
    thresholds = [x for x in numbers(*endings) if 1 < x < longest]
    if ("rope_type", "dynamic") in settings:  # which starts to scale at the limit
        thresholds, longest = [*thresholds, longest], 2 * longest
    elif ("rope_type", "longrope") in settings or ("rotary_scaling", "long") in settings:
        cached = min(numbers(*_THRESHOLDS[-2:]), default=longest)
    tokens = np.setdiff1d(np.arange(size), numbers("_id", "_token_index"))
    pad = next((x for x in numbers("pad_id", "pad_token_id") if x < size), 0)
    return Language(tokens, pad, stacks, longest, thresholds, cached)


def _flat(table: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if not isinstance(value, Mapping):
            yield str(key), value
        elif not re.search("vision|audio", str(key)):
            yield from _flat(value)
