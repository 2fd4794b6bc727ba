"""What a cache holds between the steps of decoding, for our models and for anyone's."""

from collections import Counter
from dataclasses import dataclass

from triptych.models.costs.formulas import BYTES_PER_NUMBER
from triptych_specs.config import TransformerConfig
from triptych_specs.layers import each_part


@dataclass(frozen=True)
class Array:
    """One row's share of an array in a cache."""

    width: int  # the numbers in one entry
    most: int | None = None  # entries: a window's, or 1 for an array of a fixed size
    every: int = 1  # so many tokens make one entry
    least_bytes: int = 0  # of a number, if it stays wide in a narrow model

    def bytes(self, tokens: int, dtype: str) -> int:
        entries = min(-(-tokens // self.every), self.most or tokens)
        return entries * self.width * max(BYTES_PER_NUMBER[dtype], self.least_bytes)


States = Counter[tuple[str, tuple[Array, ...]]]  # how many layers have this kind, and these arrays


def states_of(config: TransformerConfig) -> States:
    states = States()
    for times, _, part in each_part(config, "decoder"):
        if x := part.state():
            sums = Array(x.running_sums, 1, least_bytes=BYTES_PER_NUMBER["float32"])
            states[x.kind, (Array(x.per_token, x.window), Array(x.per_sequence, 1), sums)] += times
    return states


def state_bytes(states: States, rows: int, src_len: int, tgt_len: int, dtype: str) -> Counter[str]:
    """By kind, once it has read this many tokens."""
    held: Counter[str] = Counter()
    for (kind, arrays), layers in states.items():
        tokens = src_len if kind == "source" else tgt_len
        held[kind] += rows * layers * sum(array.bytes(tokens, dtype) for array in arrays)
    return held
