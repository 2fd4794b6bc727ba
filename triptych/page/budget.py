"""Where a model's parameters go, and where its FLOPs go as the sequence grows."""

from dataclasses import asdict, dataclass

from triptych.models.costs.formulas import forward_flops
from triptych.system.terminal import format_scaled
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters

LENGTHS = (16, 64, 256, 1024, 4096, 16384)
PARTS = {
    "embedding": "embeddings",
    "attention": "linear maps around the mixing of tokens",
    "scores": "mixing tokens",
    "feed_forward": "feed-forward",
    "layer_norm": "norms",
    "output": "output layer",
}
_FLOP_PARTS = {"projections": "attention", "attention": "scores"}


@dataclass(frozen=True)
class Split:
    label: str
    total: str
    shares: dict[str, float]  # by part, in percent
    is_possible: bool = True


def parameter_split(config: TransformerConfig) -> Split:
    count = count_parameters(config)
    return Split("any length", format_scaled(count.total, ""), _shares(asdict(count)))


def flop_splits(config: TransformerConfig) -> list[Split]:
    """A forward pass over one row whose source and target both have each of the lengths."""
    splits = []
    for length in LENGTHS:
        flops = forward_flops(config, 1, length, length)
        parts = {_FLOP_PARTS.get(part, part): n for part, n in asdict(flops).items()}
        total = format_scaled(flops.total, "")
        splits.append(Split(f"{length:,}", total, _shares(parts), length <= config.max_len))
    return splits


def _shares(parts: dict[str, int]) -> dict[str, float]:
    return {part: 100 * n / sum(parts.values()) for part, n in parts.items() if n}
