"""Llama as plain JAX functions, under jit, with the layers scanned and rematerialised."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HEADS, KEY_HEADS = 4, 2
MATRICES = {
    "wq": "self_attn.q_proj",
    "wk": "self_attn.k_proj",
    "wv": "self_attn.v_proj",
    "wo": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
NORMS = {"norm1": "input_layernorm", "norm2": "post_attention_layernorm"}


def rms_norm(x: Any, gain: Any) -> Any:
    squares = jnp.mean(jnp.square(x), axis=-1, keepdims=True)
    scale = jax.lax.rsqrt(squares + 1e-5)
    return x * scale * gain


def rotate(x: Any) -> Any:
    half = x.shape[-1] // 2
    rates = 10000.0 ** (-jnp.arange(half) / half)
    angles = jnp.arange(x.shape[1])[:, None, None] * rates
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attention(x: Any, p: Any) -> Any:
    batch, length, width = x.shape
    q = (x @ p["wq"]).reshape(batch, length, HEADS, -1)
    k = (x @ p["wk"]).reshape(batch, length, KEY_HEADS, -1)
    v = (x @ p["wv"]).reshape(batch, length, KEY_HEADS, -1)
    q, k = rotate(q), rotate(k)
    k = jnp.repeat(k, HEADS // KEY_HEADS, axis=2)
    v = jnp.repeat(v, HEADS // KEY_HEADS, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    scores = scores * q.shape[-1] ** -0.5
    visible = jnp.tril(jnp.ones((length, length), bool))
    scores = jnp.where(visible, scores, -1e9)
    shares = jax.nn.softmax(scores, axis=-1)
    heads = jnp.einsum("bhqk,bkhd->bqhd", shares, v)
    return heads.reshape(batch, length, width) @ p["wo"]


def block(x: Any, p: Any) -> Any:
    x = x + attention(rms_norm(x, p["norm1"]), p)
    h = rms_norm(x, p["norm2"])
    gate = jax.nn.silu(h @ p["gate"])
    h = gate * (h @ p["up"])
    return x + h @ p["down"], None


def build(weights: dict[str, Any], dtype: str = "float32") -> Callable[..., Any]:
    def stacked(name: str) -> Any:
        return np.stack([weights[f"model.layers.{n}.{name}.weight"].T for n in range(3)])

    layers = {ours: stacked(theirs) for ours, theirs in (MATRICES | NORMS).items()}
    params = {"table": weights["model.embed_tokens.weight"], "layers": layers}
    params |= {"norm": weights["model.norm.weight"], "head": weights["lm_head.weight"].T}
    params = jax.tree.map(lambda array: jnp.asarray(array, dtype), params)

    @jax.jit
    def forward(ids: Any) -> Any:
        x = params["table"][ids]
        x, _ = jax.lax.scan(jax.checkpoint(block), x, params["layers"])
        x = rms_norm(x, params["norm"])
        return x @ params["head"]

    return forward
