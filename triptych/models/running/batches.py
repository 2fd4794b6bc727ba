"""A model's arguments, as NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Integer

from triptych.models.running.backends import HostArray
from triptych_specs.config import Stack, TransformerConfig

Ids = Integer[np.ndarray, "batch len"]
Padding = Bool[np.ndarray, "batch len"]


@dataclass(frozen=True)
class Batch:
    """`model(**batch.arguments)` runs it. The paddings say which positions to disregard."""

    arguments: dict[str, HostArray] = field(default_factory=dict)
    src_padding: Padding | None = None
    tgt_padding: Padding | None = None


def pad_rows(
    rows: Sequence[Sequence[int]], fill: int | None = 0, left: bool = False
) -> tuple[Ids, Padding]:
    """Rows of unequal length as one array, and where it was filled."""
    lengths = np.array([len(row) for row in rows])
    padding = np.arange(lengths.max()) >= lengths[:, None]
    padding = padding[:, ::-1].copy() if left else padding
    ids = np.full(padding.shape, fill or 0, dtype=np.int64)
    ids[~padding] = [token for row in rows for token in row]
    return ids, padding


def make_batch(config: TransformerConfig, rows: dict[Stack, Sequence[Sequence[int]]]) -> Batch:
    """Pad each stack's rows. The padding is spelled out only where the ids cannot say it."""
    arguments, paddings = {}, {}
    for stack in rows:
        side, pad_id = "src" if stack == "encoder" else "tgt", config.pad_id(stack)
        ids, padding = pad_rows(rows[stack], pad_id)
        arguments[side], paddings[f"{side}_padding"] = ids, padding
        if not np.array_equal(ids == pad_id, padding):
            arguments[f"{side}_padding"] = padding
    return Batch(arguments, **paddings)


def random_batch(
    config: TransformerConfig,
    batch_size: int,
    src_len: int,
    tgt_len: int,
    seed: int = 0,
    padded: bool = True,
) -> Batch:
    """Random tokens. The first row is full and, if `padded`, the rest shrink to half of it."""
    random = np.random.default_rng(seed)
    rows: dict[Stack, Sequence[Sequence[int]]] = {}
    for stack in config.stacks:
        longest = src_len if stack == "encoder" else tgt_len
        lengths = np.linspace(longest, max(longest // 2, 1) if padded else longest, batch_size)
        tokens = np.flatnonzero(np.arange(config.vocab_size(stack)) != config.pad_id(stack))
        tokens = tokens if tokens.size else np.array([0])  # a vocabulary of the pad id alone
        rows[stack] = [random.choice(tokens, int(length)).tolist() for length in lengths]
    batch = make_batch(config, rows)
    if config.has_encoder and config.type_vocab_size:
        shape = (batch_size, src_len)
        batch.arguments["src_types"] = random.integers(config.type_vocab_size, size=shape)
    return batch
