"""Save a PyTorch model, and load it in Flax, bit for bit."""

import tempfile

import numpy as np

import impl_torch
from triptych import load, load_config, save

in_torch = impl_torch.Transformer(load_config("tiny"))
with tempfile.TemporaryDirectory() as folder:
    save(in_torch, folder)
    in_flax = load(folder, impl="flax", optimize=False).model

before, after = in_torch.to_weights(), in_flax.to_weights()
assert all(np.array_equal(before[name], after[name]) for name in before)
print(f"All {len(before)} tensors arrived unchanged.")
