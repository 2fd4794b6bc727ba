"""The loss that gradients and training steps are compared on: predicting each next token."""

from collections.abc import Mapping

import numpy as np
from scipy.special import log_softmax

from triptych.models.running.backends import get_backend
from triptych.models.running.batches import Batch
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch, Rows, StepSettings
from triptych_specs.weights import Weight

SETTINGS = StepSettings()


def with_labels(config: TransformerConfig, batch: Batch) -> PackedBatch:
    """The batch as the training steps take it, one sentence to a row.

    An encoder alone has no logits. Its states stand in, and so it has d_model classes.
    """
    rows: dict[str, Rows] = {}
    for side, padding in (("src", batch.src_padding), ("tgt", batch.tgt_padding)):
        if padding is not None:
            positions = np.broadcast_to(np.arange(padding.shape[1]), padding.shape).copy()
            sentences, types = (~padding).astype(int), batch.arguments.get(f"{side}_types")
            rows[side] = Rows(batch.arguments[side], positions, sentences, types)
    classes = config.vocab_size("decoder") if config.has_decoder else config.d_model
    labels = np.roll(list(rows.values())[-1].ids, -1, axis=1) % classes
    return PackedBatch(rows.get("src"), rows.get("tgt"), labels)


def reference_loss(
    config: TransformerConfig, weights: Mapping[str, Weight], batch: PackedBatch
) -> float:
    """The textbook's label-smoothed cross-entropy, from the NumPy model's ordinary call.

    The batch must have one sentence to a row.
    """
    arguments = {"src_types": batch.src and batch.src.types}
    for side, rows in (("src", batch.src), ("tgt", batch.tgt)):
        if rows is not None:
            arguments |= {side: rows.ids, f"{side}_padding": rows.sentences == 0}
    real = batch.last.sentences > 0
    logits = get_backend("numpy").build(config, weights)(**arguments)[real]
    wanted = np.full_like(logits, SETTINGS.label_smoothing / logits.shape[1])
    wanted[np.arange(len(logits)), batch.labels[real]] += 1 - SETTINGS.label_smoothing
    return float(-(wanted * log_softmax(logits, axis=1)).sum(axis=1).mean())
