"""`triptych show`."""

from typing import Annotated

import typer

from triptych.cli.options import Json, emit

_HELP = (
    "masks, positions, attention, feed-forward, norms, layers, model, counting, cache or "
    "training-step. Since 2017: rms-norm, rotary, relative-bias, grouped-queries, qk-norm, window, "
    "soft-caps, gated-feed-forward, experts, sandwich-norm or parallel-sublayers."
)


def show(
    concept: Annotated[str, typer.Argument(metavar="CONCEPT", help=_HELP)], as_json: Json = False
) -> None:
    """Print one concept in PyTorch, Flax and NumPy, side by side."""
    from triptych import page as reporting

    emit(reporting.show(concept), as_json)
