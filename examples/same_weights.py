"""Give one set of weights to all three implementations, and get the same logits."""

import jax.numpy as jnp
import numpy as np
import torch

import impl_flax
import impl_numpy
import impl_torch
from triptych import init_weights, load_config

config = load_config("tiny")
weights = init_weights(config, seed=0)
src = np.array([[5, 8, 2, 9], [7, 3, 0, 0]])  # 0 is padding
tgt = np.array([[1, 4, 6], [1, 9, 0]])

in_numpy = impl_numpy.Transformer.from_weights(config, weights)(src, tgt)
in_flax = impl_flax.Transformer.from_weights(config, weights)(jnp.array(src), jnp.array(tgt))
with torch.no_grad():
    model = impl_torch.Transformer.from_weights(config, weights)
    in_torch = model(torch.tensor(src), torch.tensor(tgt))

for name, logits in (("PyTorch", in_torch.numpy()), ("Flax", np.asarray(in_flax))):
    error = np.abs(logits - in_numpy).max() / np.abs(in_numpy).max()
    print(f"{name} against NumPy: {error:.1e}")
    assert error < 1e-5
