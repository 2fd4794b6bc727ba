"""Trace a forward pass, and see the masks at work in one head's attention weights."""

import numpy as np

from impl_numpy import Transformer
from triptych import init_weights, load_config

config = load_config("tiny")
model = Transformer.from_weights(config, init_weights(config))
trace = model.trace(src=np.array([[5, 8, 2, 0, 0]]), tgt=np.array([[1, 4, 6]]))

print("Self-attention: no query sees a later key.")
print(trace["decoder.layers.0.self_attention.weights"][0, 0].round(2))
print("Cross-attention: no query sees the source's padding.")
print(trace["decoder.layers.0.cross_attention.weights"][0, 0].round(2))
