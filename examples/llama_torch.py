"""Llama in PyTorch, with a cache. Try: python examples/llama_torch.py The capital of France is"""

import json
import math
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import nn

# What this file implements. A checkpoint that asks for anything else is refused.
ONLY = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
ONLY |= {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
ONLY |= {"rope_interleaved": False, "is_causal": True, "quantization_config": None}


def rotate(x, angles):  # (batch, len, heads, d_head), (len, 1, d_head / 2)
    """Turn each number in a head's first half, with its partner in the second, by their angle."""
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        d_model, d_ff, self.d_head = config.hidden_size, config.intermediate_size, config.head_dim
        d_q = config.num_attention_heads * config.head_dim
        d_kv = config.num_key_value_heads * config.head_dim
        linear = partial(nn.Linear, bias=False)
        norm = partial(nn.RMSNorm, d_model, config.rms_norm_eps)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.q_proj, self.o_proj = linear(d_model, d_q), linear(d_q, d_model)
        self.k_proj, self.v_proj = linear(d_model, d_kv), linear(d_model, d_kv)
        self.gate_proj, self.up_proj = linear(d_model, d_ff), linear(d_model, d_ff)
        self.down_proj = linear(d_ff, d_model)

    def attention(self, x, positions, angles, kept):
        """`kept` holds the earlier tokens' keys and values: (2, batch, keys, kv_heads, d_head)."""
        heads = (*x.shape[:2], -1, self.d_head)  # (batch, len, heads or kv_heads, d_head)
        query, key, value = (f(x).reshape(heads) for f in (self.q_proj, self.k_proj, self.v_proj))
        query, key = rotate(query, angles), rotate(key, angles)
        kept = torch.cat([kept, torch.stack([key, value])], dim=2)
        key, value = kept.repeat_interleave(query.shape[2] // key.shape[2], dim=3)  # 0, 0, 1, 1
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(self.d_head)
        future = torch.arange(key.shape[1], device=x.device) > positions[:, None]  # (len, keys)
        weights = scores.masked_fill(future, -math.inf).softmax(dim=-1)  # (batch, heads, len, keys)
        mixed = torch.einsum("bhqk,bkhd->bqhd", weights, value)  # (batch, len, heads, d_head)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), kept

    def forward(self, x, positions, angles, kept):  # x: (batch, len, d_model), positions: (len,)
        attended, kept = self.attention(self.input_layernorm(x), positions, angles, kept)
        x = x + attended
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(nn.functional.silu(self.gate_proj(h)) * self.up_proj(h)), kept


class Llama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.base, self.kv_shape = config.rope_theta, (config.num_key_value_heads, config.head_dim)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, ids, cache=None):  # (batch, len) -> (batch, len, vocab)
        """Logits for the token after each of `ids`, and the cache to pass with the next ids."""
        x, half = self.embed_tokens(ids), self.kv_shape[1] // 2
        empty = x.new_zeros(2, len(x), 0, *self.kv_shape)
        kept = list(cache or [empty] * len(self.layers))
        positions = kept[0].shape[2] + torch.arange(ids.shape[1])
        rates = self.base ** -(torch.arange(half, dtype=torch.float64) / half)
        angles = positions[:, None, None] * rates % math.tau  # so that float32 can hold them
        for n, layer in enumerate(self.layers):
            x, kept[n] = layer(x, positions.to(x.device), angles.to(x), kept[n])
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
            weights[re.sub(r"model\.|self_attn\.|mlp\.", "", name)] = weight.float()
    if config.tie_word_embeddings:
        weights.setdefault("lm_head.weight", weights["embed_tokens.weight"])
    with torch.device("meta"):  # shapes alone, until the weights are assigned
        model = Llama(config)
    model.load_state_dict(weights, assign=True)
    return model


@torch.inference_mode()
def generate(model, ids, limit, stop=()):
    """The likeliest next token, again and again. The model reads each token only once."""
    tokens, cache = [], None
    while len(tokens) < limit and not (tokens and tokens[-1] in stop):
        logits, cache = model(torch.tensor([tokens[-1:] or ids]), cache)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


if __name__ == "__main__":
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompt = " ".join(sys.argv[1:]) or "The capital of France is"
    stop = [read_config(folder).eos_token_id]
    print(prompt + tokenizer.decode(generate(load(folder), tokenizer.encode(prompt).ids, 20, stop)))
