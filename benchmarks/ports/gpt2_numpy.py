"""GPT-2 in NumPy, one sequence and one head at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

HEADS = 4


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    mean = np.mean(x, axis=-1, keepdims=True)
    variance = np.var(x, axis=-1, keepdims=True)
    x = (x - mean) / np.sqrt(variance + 1e-5)
    return gain * x + bias


def softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def attention(x: Any, w: dict[str, Any]) -> Any:
    packed = x @ w["attn.c_attn.weight"] + w["attn.c_attn.bias"]
    q, k, v = (np.split(part, HEADS, axis=-1) for part in np.split(packed, 3, axis=-1))
    future = np.triu(np.ones((len(x), len(x)), x.dtype), 1) * -1e4
    out = np.zeros(x.shape, x.dtype)
    for head in range(HEADS):
        size = q[head].shape[-1]
        scores = q[head] @ k[head].T / size**0.5
        scores = scores + future
        out[:, head * size : (head + 1) * size] = softmax(scores) @ v[head]
    return out @ w["attn.c_proj.weight"] + w["attn.c_proj.bias"]


def block(x: Any, w: dict[str, Any]) -> Any:
    x = x + attention(layer_norm(x, w["ln_1.weight"], w["ln_1.bias"]), w)
    h = layer_norm(x, w["ln_2.weight"], w["ln_2.bias"])
    h = h @ w["mlp.c_fc.weight"] + w["mlp.c_fc.bias"]
    h = gelu(h)
    h = h @ w["mlp.c_proj.weight"] + w["mlp.c_proj.bias"]
    return x + h


def build(weights: dict[str, Any], dtype: str = "float32") -> Callable[..., Any]:
    w = {name.removeprefix("transformer."): x.astype(dtype) for name, x in weights.items()}
    layers = [{k[4:]: x for k, x in w.items() if k.startswith(f"h.{n}.")} for n in range(2)]

    def sequence(ids: Any) -> Any:
        x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
        for layer in layers:
            x = block(x, layer)
        x = layer_norm(x, w["ln_f.weight"], w["ln_f.bias"])
        return x @ w["wte.weight"].T

    return lambda ids: np.stack([sequence(row) for row in ids])
