"""The position table that the peers are given, since each has its own idea of sinusoids or none."""

import numpy as np
from jaxtyping import Float

from impl_numpy.embeddings import sinusoids
from triptych_specs.config import TransformerConfig


def position_table(config: TransformerConfig) -> Float[np.ndarray, "max_len d_model"]:
    return sinusoids(np.arange(config.max_len)[None], config)[0].astype(np.float32)
