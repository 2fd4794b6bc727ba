"""`--memory`: the longest context and the largest batch that fit, or the fewest devices."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from triptych.models.costs.training import USES, Setup, Sizes
from triptych_specs.errors import InputError, require_at_least

MOST_DEVICES = 2**20
_ENDLESS = 2**62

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


def most_that_fits(
    held: Callable[[int, int], int], budget: int, rows: int, tokens: int, max_len: int | None
) -> dict[str, float]:
    """`held` gives the bytes for so many rows and tokens. What costs nothing fits without end."""

    def most(cost: Callable[[int], int], limit: int) -> float:
        found = bisect_left(
            range(1, min(limit, _ENDLESS) + 1), True, key=lambda n: cost(n) > budget
        )
        return math.inf if found == _ENDLESS else found

    return {
        "bytes": held(rows, tokens),
        "longest_context": most(lambda n: held(rows, n), max_len or _ENDLESS),
        "largest_batch": most(lambda n: held(n, tokens), _ENDLESS),
    }


def largest_batches(
    setup: Setup, sizes: Sizes, towers: int, budget: int, dtype: str
) -> dict[str, int]:
    """For inference and for training, at these lengths; 0 if not even one row fits."""
    one, two = (setup.peak_bytes(_with_rows(sizes, rows), dtype, towers) for rows in (1, 2))
    return {use: max(1 + (budget - one[use]) // (two[use] - one[use]), 0) for use in USES}


def devices_needed(
    setup: Setup, sizes: Sizes, towers: int, budget: int, dtype: str
) -> dict[str, int | None]:
    """The fewest on each of which one row fits; None if it is too large for any number."""

    def fewest(setup: Setup, use: str) -> int | None:
        def fits(devices: int) -> bool:
            peaks = replace(setup, devices=devices).peak_bytes(_with_rows(sizes, 1), dtype, towers)
            return peaks[use] <= budget

        if fits(1):  # one device alone gathers nothing
            return 1
        found = bisect_left(range(MOST_DEVICES + 1), True, lo=2, key=fits)
        return found if found <= MOST_DEVICES else None

    sparing = replace(setup, fused_attention=True, recompute=True)
    found = {use: fewest(setup, use) for use in USES}
    return found | {"training_fused_recomputed": fewest(sparing, "training")}


def _with_rows(sizes: Sizes, rows: int) -> Sizes:
    return sizes[0], rows, sizes[2], sizes[3]
