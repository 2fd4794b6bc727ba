"""An answer to each exercise, in what NumPy, PyTorch and JAX have in common.

`xp` is the framework. The tests copy each function into its exercise's file.
"""

import numpy as xp


def softmax(scores):
    exp = xp.exp(scores - xp.amax(scores, -1)[..., None])
    return exp / exp.sum(-1)[..., None]


def future_mask(queries, keys):
    return xp.arange(keys) > xp.arange(keys - queries, keys)[:, None]


def attention(query, key, value, mask):
    scores = xp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    weights = softmax(xp.where(mask, -1e30, scores)) * ~mask
    return xp.einsum("bhqk,bkhd->bqhd", weights, value)


def multi_head_attention(x, source, mask, weights, d_head):
    inputs = {"query": x, "key": source, "value": source}
    heads = [(y @ weights[name]).reshape(*y.shape[:2], -1, d_head) for name, y in inputs.items()]
    return attention(*heads, mask).reshape(x.shape) @ weights["output"]


def sinusoids(positions, d_model):
    angles = positions[:, None] / 10000 ** (xp.arange(0, d_model, 2) / d_model)
    return xp.stack([xp.sin(angles), xp.cos(angles)], -1).reshape(-1, d_model)


def layer_norm(x, gain, bias, eps):
    centred = x - x.mean(-1)[..., None]
    variance = (centred**2).mean(-1)[..., None]
    return centred / xp.sqrt(variance + eps) * gain + bias


def feed_forward(x, weights):
    hidden = x @ weights["hidden"]["weight"] + weights["hidden"]["bias"]
    return xp.clip(hidden, 0, None) @ weights["output"]["weight"] + weights["output"]["bias"]


def encoder_layer(x, mask, weights, d_head, eps):
    x = x + multi_head_attention(x, x, mask, weights["self_attention"], d_head)
    x = layer_norm(x, *weights["self_attention_norm"].values(), eps)
    x = x + feed_forward(x, weights["feed_forward"])
    return layer_norm(x, *weights["feed_forward_norm"].values(), eps)


def rms_norm(x, gain, eps):
    return x / xp.sqrt((x * x).mean(-1)[..., None] + eps) * gain


def rotate(x, positions, base):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * base ** -(xp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], xp.cos(angles), xp.sin(angles)
    return xp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def gated_feed_forward(x, weights):
    gate, hidden = x @ weights["gate"], x @ weights["hidden"]
    return (gate / (1 + xp.exp(-gate)) * hidden) @ weights["output"]


def mixture_of_experts(x, weights, per_token):
    shares = softmax(x @ weights["router"])
    shares = shares * (xp.argsort(xp.argsort(-shares)) < per_token)
    shares = shares / shares.sum(-1)[..., None]
    results = xp.stack([gated_feed_forward(x, expert) for expert in weights["experts"]], -1)
    return (results * shares[:, :, None]).sum(-1)


def grouped_attention(x, weights, d_head, base):
    heads, positions = (*x.shape[:2], -1, d_head), xp.arange(x.shape[1])
    query, key, value = ((x @ weights[name]).reshape(heads) for name in ("query", "key", "value"))
    query, key = rotate(query, positions, base), rotate(key, positions, base)
    shared = xp.arange(query.shape[2]) // (query.shape[2] // key.shape[2])
    mask = future_mask(x.shape[1], x.shape[1])
    mixed = attention(query, key[:, :, shared], value[:, :, shared], mask)
    return mixed.reshape(*x.shape[:2], -1) @ weights["output"]


def decoder(ids, weights, d_head, base, eps):
    x = weights["tokens"][ids]
    for layer in weights["layers"]:
        h = rms_norm(x, layer["self_attention_norm"], eps)
        x = x + grouped_attention(h, layer["self_attention"], d_head, base)
        h = rms_norm(x, layer["feed_forward_norm"], eps)
        x = x + gated_feed_forward(h, layer["feed_forward"])
    return rms_norm(x, weights["norm"], eps) @ weights["output"]


def cached_decoder(ids, cache, weights, d_head, base, eps):
    cache = cache or {"length": 0}
    x, start = weights["tokens"][ids], cache["length"]
    cache["length"] += ids.shape[1]
    heads, positions = (*ids.shape, -1, d_head), start + xp.arange(ids.shape[1])
    for n, layer in enumerate(weights["layers"]):
        h, own = rms_norm(x, layer["self_attention_norm"], eps), layer["self_attention"]
        query, key, value = ((h @ own[name]).reshape(heads) for name in ("query", "key", "value"))
        query, key = rotate(query, positions, base), rotate(key, positions, base)
        new = xp.stack([key, value])
        key, value = cache[n] = xp.concatenate([cache[n], new], 2) if start else new
        shared = xp.arange(query.shape[2]) // (query.shape[2] // key.shape[2])
        mask = future_mask(query.shape[1], key.shape[1])
        mixed = attention(query, key[:, :, shared], value[:, :, shared], mask)
        x = x + mixed.reshape(*ids.shape, -1) @ own["output"]
        h = rms_norm(x, layer["feed_forward_norm"], eps)
        x = x + gated_feed_forward(h, layer["feed_forward"])
    return rms_norm(x, weights["norm"], eps) @ weights["output"], cache
