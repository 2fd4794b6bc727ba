"""The masks that a model gives its stacks, against the definition."""

import numpy as np

from triptych.models.running.backends import Backend, HostArray
from triptych.models.running.batches import Batch
from triptych.models.running.interface import Array, Model
from triptych_specs.tracing import replaced


def applies_right_masks(backend: Backend, model: Model, batch: Batch) -> bool:
    """Found from an ordinary call, in which the stacks only note the masks that they get."""
    config, given = model.config, list[HostArray]()

    def stack(ids: Array, *arguments: Array) -> Array:
        arrays = (backend.numpy(x) for x in arguments if x is not None)
        given.extend(x for x in arrays if x.dtype == bool)
        return backend.array(np.zeros((*ids.shape, config.d_model), np.float32))

    hollow = replaced(model, encoder=stack, decoder=stack, head=None, predict=lambda x: x)
    hollow(**backend.arrays(batch.arguments))

    expected = source = [] if batch.src_padding is None else [batch.src_padding[:, None, None]]
    if (padding := batch.tgt_padding) is not None:
        future = ~np.tri(padding.shape[1], dtype=bool)
        expected = [*source, padding[:, None, None] | future, *source]
    return len(given) == len(expected) and all(map(np.array_equal, given, expected))
