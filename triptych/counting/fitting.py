"""`--memory`: the largest batch that fits."""

import re
from decimal import Decimal

from triptych.sizing.activations import saved_activations, working_bytes
from triptych.sizing.costs import memory_bytes
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, require_at_least

_SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+) *(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def parse_bytes(size: int | str) -> int:
    """A number of bytes, or a size like "16GB" (powers of 1,000) or "16GiB" (of 1,024)."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip())
        if match is None or not size.strip()[-1].isalpha():  # a bare 16 does not mean 16 bytes
            raise InputError(
                f"memory takes a size with its unit, like 16GB or 512MiB, not {size!r}"
            )
        number, prefix, binary = match.groups(default="")
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    require_at_least(1, memory=size)
    return size


def peak_bytes(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> dict[str, int]:
    """The most that inference and training each hold at once."""
    sizes = (config, batch_size, src_len, tgt_len, dtype)
    held = memory_bytes(*sizes)
    both = held["weights"] + working_bytes(*sizes)
    to_learn = held["gradients"] + held["adam_state"] + saved_activations(*sizes).total
    return {"inference": both + held["kv_cache"], "training": both + to_learn}


def largest_batches(
    config: TransformerConfig, src_len: int, tgt_len: int, dtype: str, budget: int
) -> dict[str, int]:
    """For inference and for training; 0 if not even one row fits."""
    fixed, one_row = (peak_bytes(config, rows, src_len, tgt_len, dtype) for rows in (0, 1))
    return {use: max((budget - fixed[use]) // (one_row[use] - fixed[use]), 0) for use in fixed}
