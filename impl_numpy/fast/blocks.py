"""Cutting an axis into blocks that stay in the cache."""


def slices(size: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, start + step) for start in range(0, size, step)]
