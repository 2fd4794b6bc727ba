"""What a report runs besides `compare`: a pass of the reference that keeps attention's weights."""

import numpy as np
from jaxtyping import Float

from triptych.models.running.backends import get_backend
from triptych.models.running.batches import Batch
from triptych.models.sources import Source
from triptych.verify.compare import Comparison
from triptych.verify.compare.forward import Runner
from triptych.verify.compare.pieces import pieces_of

Attention = dict[str, Float[np.ndarray, "heads queries keys"]]  # of the first row, by step


def input_sizes(comparison: Comparison) -> tuple[int, int, int]:
    """The batch size and both lengths. A model with one stack has the same length twice."""
    shapes = list(comparison.input_shapes.values())
    return shapes[0][0], shapes[0][1], shapes[-1][1]


def trace_attention(source: Source, batch: Batch, seed: int, by_layers: bool) -> Attention:
    reference, attention = Runner(get_backend("numpy"), "float64"), {}
    for piece in pieces_of(source, batch, seed, by_layers):
        for step, value in reference.trace(reference.build(piece), piece).items():
            if step.endswith(".weights") and (name := piece.whole_name(step)):
                attention[name] = value[0].copy()
    return attention
