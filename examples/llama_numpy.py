"""Llama in NumPy, with a cache. Try: python examples/llama_numpy.py The capital of France is"""

import json
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  (it lets NumPy read bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from scipy.special import expit, softmax
from tokenizers import Tokenizer

# What this file implements. A checkpoint that asks for anything else is refused.
ONLY = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
ONLY |= {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
ONLY |= {"rope_interleaved": False, "is_causal": True, "quantization_config": None}


def linear(weight):
    return lambda x: x @ weight.T  # a checkpoint's matrices are (out, in)


def rms_norm(gain, eps):
    return lambda x: x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * gain


def rotate(x, angles):  # (batch, len, heads, d_head), (len, 1, d_head / 2)
    """Turn each number in a head's first half, with its partner in the second, by their angle."""
    (a, b), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concat([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Layer:
    def __init__(self, config, weights, n):
        self.d_head = config.head_dim
        for name in ("input_layernorm", "post_attention_layernorm"):
            setattr(self, name, rms_norm(weights[f"layers.{n}.{name}.weight"], config.rms_norm_eps))
        for name in ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"):
            setattr(self, name, linear(weights[f"layers.{n}.{name}.weight"]))

    def attention(self, x, positions, angles, kept):
        """`kept` holds the earlier tokens' keys and values: (2, batch, keys, kv_heads, d_head)."""
        heads = (*x.shape[:2], -1, self.d_head)  # (batch, len, heads or kv_heads, d_head)
        query, key, value = (f(x).reshape(heads) for f in (self.q_proj, self.k_proj, self.v_proj))
        query, key = rotate(query, angles), rotate(key, angles)
        kept = np.concat([kept, np.stack([key, value])], axis=2)
        key, value = kept.repeat(query.shape[2] // key.shape[2], axis=3)  # 0, 0, 1, 1
        scores = np.einsum("bqhd,bkhd->bhqk", query, key, optimize=True) / math.sqrt(self.d_head)
        future = np.arange(key.shape[1]) > positions[:, None]  # (len, keys)
        weights = softmax(np.where(future, -math.inf, scores), axis=-1)  # (batch, heads, len, keys)
        mixed = np.einsum("bhqk,bkhd->bqhd", weights, value, optimize=True)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), kept

    def __call__(self, x, positions, angles, kept):  # x: (batch, len, d_model), positions: (len,)
        attended, kept = self.attention(self.input_layernorm(x), positions, angles, kept)
        x = x + attended
        h = self.post_attention_layernorm(x)
        gate = self.gate_proj(h)
        return x + self.down_proj(gate * expit(gate) * self.up_proj(h)), kept  # expit is sigmoid


class Llama:
    def __init__(self, config, weights):
        self.base, self.kv_shape = config.rope_theta, (config.num_key_value_heads, config.head_dim)
        self.embed_tokens = weights["embed_tokens.weight"]
        self.layers = [Layer(config, weights, n) for n in range(config.num_hidden_layers)]
        self.norm = rms_norm(weights["norm.weight"], config.rms_norm_eps)
        self.lm_head = linear(weights["lm_head.weight"])

    def __call__(self, ids, cache=None):  # (batch, len) -> (batch, len, vocab)
        """Logits for the token after each of `ids`, and the cache to pass with the next ids."""
        x, half = self.embed_tokens[ids], self.kv_shape[1] // 2
        empty = np.zeros((2, len(x), 0, *self.kv_shape), x.dtype)
        kept = list(cache or [empty] * len(self.layers))
        positions = kept[0].shape[2] + np.arange(ids.shape[1])
        rates = self.base ** -(np.arange(half) / half)
        angles = positions[:, None, None] * rates % math.tau  # so that float32 can hold them
        for n, layer in enumerate(self.layers):
            x, kept[n] = layer(x, positions, angles.astype(x.dtype), kept[n])
        return self.lm_head(self.norm(x)), kept


def read_config(folder):
    given = json.loads(Path(folder, "config.json").read_bytes())
    given |= given.get("rope_scaling") or given.get("rope_parameters") or {}
    config = ONLY | {"rms_norm_eps": 1e-6, "rope_theta": 10000, "tie_word_embeddings": False}
    config |= {key: value for key, value in given.items() if value is not None}
    if refused := {key: config[key] for key in ONLY if config[key] != ONLY[key]}:
        raise ValueError(f"this file does not implement {refused}")
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return SimpleNamespace(**config)


def load(folder):
    config, weights = read_config(folder), {}
    for file in Path(folder).glob("model*.safetensors"):
        for name, weight in load_file(file).items():
            weights[re.sub(r"model\.|self_attn\.|mlp\.", "", name)] = weight.astype(np.float32)
    if config.tie_word_embeddings:
        weights.setdefault("lm_head.weight", weights["embed_tokens.weight"])
    return Llama(config, weights)


def generate(model, ids, limit, stop=()):
    """The likeliest next token, again and again. The model reads each token only once."""
    tokens, cache = [], None
    while len(tokens) < limit and not (tokens and tokens[-1] in stop):
        logits, cache = model(np.array([tokens[-1:] or ids]), cache)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


if __name__ == "__main__":
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompt = " ".join(sys.argv[1:]) or "The capital of France is"
    stop = [read_config(folder).eos_token_id]
    print(prompt + tokenizer.decode(generate(load(folder), tokenizer.encode(prompt).ids, 20, stop)))
