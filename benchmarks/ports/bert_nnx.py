"""BERT's encoder from NNX's stock layers."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

WIDTH, HEADS, HIDDEN, VOCAB, LENGTH = 32, 4, 48, 50, 16


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norm1 = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: Any, mask: Any) -> Any:
        h = self.attention(x, mask=mask)
        x = self.norm1(x + h)
        h = self.up(x)
        h = nnx.gelu(h, approximate=False)
        h = self.down(h)
        h = self.dropout(h)
        return self.norm2(x + h)


class Bert(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.types = nnx.Embed(2, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(2)])
        self.pooler = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, ids: Any, visible: Any) -> Any:
        x = self.words(ids) + self.positions(jnp.arange(ids.shape[1]))
        x = x + self.types(jnp.zeros_like(ids))
        x = self.norm(x)
        mask = visible[:, None, None, :] > 0
        for layer in self.layers:
            x = layer(x, mask)
        pooled = self.pooler(x[:, 0])
        return x, jnp.tanh(pooled)


def build(weights: dict[str, Any], dtype: str = "float32") -> nnx.Module:
    model = nnx.eval_shape(lambda: Bert(nnx.Rngs(0)))

    def load(module: Any, name: str) -> None:
        weight = weights[f"{name}.weight"]
        if isinstance(module, nnx.Embed):
            module.embedding.set_value(jnp.asarray(weight, dtype))
            module.dtype = dtype
            return
        target: Any = module.scale if isinstance(module, nnx.LayerNorm) else module.kernel
        target.set_value(jnp.asarray(weight.T.reshape(target.shape), dtype))
        module.bias.set_value(
            jnp.asarray(weights[f"{name}.bias"].reshape(module.bias.shape), dtype)
        )

    load(model.words, "embeddings.word_embeddings")
    load(model.positions, "embeddings.position_embeddings")
    load(model.types, "embeddings.token_type_embeddings")
    load(model.norm, "embeddings.LayerNorm")
    load(model.pooler, "pooler.dense")
    for n, layer in enumerate(model.layers):
        load(layer.attention.query, f"encoder.layer.{n}.attention.self.query")
        load(layer.attention.key, f"encoder.layer.{n}.attention.self.key")
        load(layer.attention.value, f"encoder.layer.{n}.attention.self.value")
        load(layer.attention.out, f"encoder.layer.{n}.attention.output.dense")
        load(layer.norm1, f"encoder.layer.{n}.attention.output.LayerNorm")
        load(layer.up, f"encoder.layer.{n}.intermediate.dense")
        load(layer.down, f"encoder.layer.{n}.output.dense")
        load(layer.norm2, f"encoder.layer.{n}.output.LayerNorm")
        layer.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    model.eval()
    return model
