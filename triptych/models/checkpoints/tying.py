"""Which token tables are one and the same. As in transformers, the tensors have the last word."""

from collections.abc import Callable

from triptych_specs.config import TransformerConfig

SOURCE, TARGET = "encoder.embedding.tokens.weight", "decoder.embedding.tokens.weight"
HEAD = "output.weight"
TABLES = (SOURCE, TARGET, HEAD)

_GROUPS = {
    "none": (),
    "decoder": (TARGET, HEAD),
    "inputs": (SOURCE, TARGET),
    "all": TABLES,
}


def tied_to(name: str, config: TransformerConfig, tying: str) -> list[str]:
    """The other uses of a table, under one value of `tie_embeddings`."""
    group = _GROUPS[tying] if name in _GROUPS[tying] else ()
    return [use for use in group if use != name and (use != SOURCE or config.has_encoder)]


def tying_that_holds(
    config: TransformerConfig, tying: str, differ: Callable[[str, str], bool]
) -> str:
    """As much of a tying as the stored tables bear out."""
    if not config.has_decoder:
        return tying
    tied = tied_to(TARGET, config, tying)
    kept = {use for use in tied if not differ(TARGET, use)}
    if len(kept) == len(tied):
        return tying
    return "inputs" if SOURCE in kept else "decoder" if HEAD in kept else "none"
