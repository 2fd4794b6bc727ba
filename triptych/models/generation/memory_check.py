"""Whether a generation fits in memory. The cache grows with use, so a mere bound costs nothing."""

from collections.abc import Sequence

from triptych.models.costs.needs import bytes_to_decode, bytes_to_read
from triptych.models.generation.request import Request
from triptych.models.generation.settings import GenerationSettings
from triptych.system.memory import require_memory
from triptych_specs.config import TransformerConfig

PROMPT_CHUNK = 512  # a prompt is read this many tokens at a time, so that its mask stays small
_FEWER = "use a smaller batch_size, or fewer beams or tokens"


def require_memory_for_one(config: TransformerConfig, settings: GenerationSettings) -> None:
    """Refuse a number of new tokens that not even one input on its own could reach."""
    name = "max_new_tokens" if settings.needs_room_for_all else "min_new_tokens"
    if tokens := getattr(settings, name):
        needed = bytes_to_decode(config, 1, settings.num_beams, 0, tokens, "float32")
        require_memory(needed, f"use a smaller model, or lower {name}, which is {tokens:,}")


def require_memory_for_batch(
    config: TransformerConfig, settings: GenerationSettings, batch: Sequence[Request], dtype: str
) -> None:
    """Refuse a batch for what it is sure to take: all up to the first chance to end."""
    src_len = max(len(request.source) for request in batch)
    tgt_len = max(_least_length(request, settings) for request in batch)
    needed = bytes_to_decode(config, len(batch), settings.num_beams, src_len, tgt_len, dtype)
    prompt = min(max(len(request.prompt) for request in batch), PROMPT_CHUNK)
    require_memory(needed + bytes_to_read(config, len(batch), src_len, prompt, dtype), _FEWER)


def require_growth(config: TransformerConfig, rows: int, slots: int, dtype: str) -> None:
    """Refuse more slots for a cache, sooner than let the system kill the process."""
    require_memory(bytes_to_decode(config, rows, 1, 0, slots, dtype), _FEWER)


def _least_length(request: Request, settings: GenerationSettings) -> int:
    if not settings.eos_token_ids:
        return request.max_length
    return min(max(len(request.prompt), request.min_length), request.max_length)
