"""Check an encoder built on stock `nnx.MultiHeadAttention` and `nnx.LayerNorm`.

It is meant to be a port of a PyTorch model with GELU. Two of Flax's defaults stand in the way:
LayerNorm's epsilon is 1e-6, and `nnx.gelu` is the tanh approximation.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import triptych

PAD = 0


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.expand = nnx.Linear(width, 48, rngs=rngs)
        self.shrink = nnx.Linear(48, width, rngs=rngs)
        self.ln_1 = nnx.LayerNorm(width, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x, visible):
        x = self.ln_1(x + self.attention(x, mask=visible))
        return self.ln_2(x + self.shrink(nnx.gelu(self.expand(x))))


class Encoder(nnx.Module):
    def __init__(self, rngs, vocab=50, width=32):
        self.words = nnx.Embed(vocab, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(2)])

    def __call__(self, ids):
        width = self.words.features
        angles = np.outer(np.arange(ids.shape[1]), 1e4 ** -(np.arange(0, width, 2) / width))
        waves = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, width)
        x = self.words(ids) * width**0.5 + jnp.asarray(waves)
        for block in self.blocks:
            x = block(x, visible=(ids != PAD)[:, None, None, :])
        return x


if __name__ == "__main__":
    result = triptych.check_module(
        Encoder(nnx.Rngs(0)),
        call=lambda model, src, tgt: model(src),
        activation="gelu",  # what it is meant to be
        layer_norm_eps=1e-5,
    )
    print(result)
