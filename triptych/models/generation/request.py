"""One input, with the settings worked out for its length."""

from collections.abc import Sequence
from dataclasses import dataclass

from triptych.models.generation.settings import GenerationSettings
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

DEFAULT_NEW_TOKENS = 20  # as in transformers


@dataclass(frozen=True)
class Request:
    source: list[int]  # for the encoder; empty without one
    prompt: list[int]  # what the decoder starts from
    min_length: int  # both count the prompt
    max_length: int
    repeat: int = 0  # how many equal inputs came right before: each draws its own sample

    @property
    def size(self) -> int:
        return len(self.source) + len(self.prompt)


def check_settings(config: TransformerConfig, settings: GenerationSettings) -> None:
    """Refuse settings that no input could satisfy with this model."""
    if not config.has_decoder:
        raise InputError("this model has no decoder, so it cannot generate")
    if not config.predicts_tokens:
        raise InputError(
            f"this model has task_head = {config.task_head!r} and no output layer, so it cannot "
            "generate"
        )
    if config.has_encoder and settings.decoder_start_token_id is None:
        raise InputError("decoder_start_token_id is required: the model's settings have none")
    if config.has_encoder and settings.decoder_start_token_id == config.tgt_pad_id:
        raise InputError(
            f"decoder_start_token_id and tgt_pad_id are both {config.tgt_pad_id}, which would hide "
            "the start token: set tgt_pad_id to none"
        )
    named: dict[str, Sequence[int | None]] = {
        "decoder_start_token_id": [settings.decoder_start_token_id] if config.has_encoder else [],
        "forced_bos_token_id": [settings.forced_bos_token_id],
        "forced_eos_token_id": [settings.forced_eos_token_id],
        "bad_words_ids": [token for word in settings.bad_words_ids for token in word],
        "suppress_tokens": list(settings.suppress_tokens),
    }
    vocab_size = config.vocab_size("decoder")
    for name, tokens in named.items():
        for token in tokens:
            if token is not None and token >= vocab_size:
                raise InputError(f"{name} has {token}, but tgt_vocab_size is {vocab_size}")
    most = settings.max_new_tokens
    if most is not None and (settings.min_new_tokens or 0) > most:
        raise InputError(f"min_new_tokens {settings.min_new_tokens} exceeds max_new_tokens {most}")
    if _longest_prompt(config, settings) < 1:
        raise InputError(
            f"{_least_new_tokens(settings)} new tokens and a prompt do not fit in "
            f"{_length_limit(config, settings)[0]}"
        )


def longest_input(config: TransformerConfig, settings: GenerationSettings) -> int:
    """The most tokens that an input may have."""
    return config.max_len if config.has_encoder else _longest_prompt(config, settings)


def make_request(
    config: TransformerConfig, settings: GenerationSettings, ids: Sequence[int], repeat: int = 0
) -> Request:
    """Raises InputError with what is wrong, worded to follow the input's name."""
    ids, limit = list(ids), longest_input(config, settings)
    limit_name, length_limit = _length_limit(config, settings)
    if not ids:
        raise InputError("has no tokens")
    if len(ids) > limit:
        why = f"{limit_name} less {_least_new_tokens(settings)} new"
        why = "max_len" if config.has_encoder else why
        raise InputError(
            f"has {len(ids)} tokens, over the limit of {limit} ({why}); --truncate cuts text"
        )
    vocab_size = config.vocab_size(config.stacks[0])
    for token in ids:
        if not 0 <= token < vocab_size:
            raise InputError(f"has the token id {token!r}, outside 0 to {vocab_size - 1}")

    start = settings.decoder_start_token_id
    source, prompt = (ids, [start or 0]) if config.has_encoder else ([], ids)
    shortest = settings.min_length
    if settings.min_new_tokens is not None:
        shortest = len(prompt) + settings.min_new_tokens
    if settings.max_new_tokens is not None:
        longest = min(len(prompt) + settings.max_new_tokens, length_limit)
    else:
        by_default = len(prompt) + max(DEFAULT_NEW_TOKENS, settings.min_new_tokens or 0)
        longest = min(settings.max_length or by_default, length_limit)
    return Request(source, prompt, shortest, longest, repeat)


def _least_new_tokens(settings: GenerationSettings) -> int:
    """How many tokens were explicitly asked for, which there must be room for."""
    most = settings.max_new_tokens if settings.needs_room_for_all else None
    return most or settings.min_new_tokens or 1


def _length_limit(config: TransformerConfig, settings: GenerationSettings) -> tuple[str, int]:
    """The bound on the prompt and the new tokens together, and its name."""
    length = settings.max_length if settings.max_new_tokens is None else None
    if length is not None and length < config.max_len:
        return f"max_length {length}", length
    return f"max_len {config.max_len}", config.max_len


def _longest_prompt(config: TransformerConfig, settings: GenerationSettings) -> int:
    return _length_limit(config, settings)[1] - _least_new_tokens(settings)
