"""Mixtral as one PyTorch function, with every expert run on every token, and in-place sums."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HEADS, HEAD, CHOSEN = 4, 8, 2


def norm(x: Tensor, gain: Tensor) -> Tensor:
    length = torch.sqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-5)
    return gain * (x / length)


def attention(x: Tensor, w: dict[str, Tensor]) -> Tensor:
    length = x.shape[1]
    q, k, v = (x @ w[f"self_attn.{name}_proj.weight"].T for name in "qkv")
    q, k, v = (part.view(len(x), length, HEADS, HEAD) for part in (q, k, v))
    angles = torch.arange(length)[:, None, None] / 1e6 ** (torch.arange(HEAD) % 4 / 4)
    signs = torch.tensor([-1, -1, -1, -1, 1, 1, 1, 1])
    cos, sin = angles.cos().to(x.dtype), (signs * angles.sin()).to(x.dtype)
    q, k = (part * cos + part.roll(4, -1) * sin for part in (q, k))
    q = q / HEAD**0.5
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
    scores.masked_fill_(torch.ones(length, length).triu(1).bool(), -torch.inf)
    shares = scores.softmax(-1)
    mixed = torch.einsum("bhqk,bkhd->bqhd", shares, v)
    return mixed.flatten(2) @ w["self_attn.o_proj.weight"].T


def experts(x: Tensor, w: dict[str, Tensor]) -> Tensor:
    votes = (x @ w["mlp.gate.weight"].T).softmax(-1)
    best, chosen = votes.topk(CHOSEN)
    best = best / best.sum(-1, keepdim=True)
    shares = torch.zeros_like(votes).scatter(-1, chosen, best)
    gate, up = torch.einsum("bld,ehd->bleh", x, w["mlp.experts.gate_up_proj"]).chunk(2, -1)
    hidden = gate * gate.sigmoid() * up
    results = torch.einsum("bleh,edh->bled", hidden, w["mlp.experts.down_proj"])
    return (shares[..., None] * results).sum(2)


def build(weights: dict[str, Any], dtype: str = "float32") -> Callable[..., Any]:
    w = {
        k.removeprefix("model."): torch.tensor(x).to(getattr(torch, dtype))
        for k, x in weights.items()
    }
    layers = [{k[9:]: x for k, x in w.items() if k.startswith(f"layers.{n}.")} for n in range(2)]

    def forward(ids: Tensor) -> Tensor:
        x = w["embed_tokens.weight"][ids]
        for layer in layers:
            x += attention(norm(x, layer["input_layernorm.weight"]), layer)
            x += experts(norm(x, layer["post_attention_layernorm.weight"]), layer)
        return norm(x, w["norm.weight"]) @ w["lm_head.weight"].T

    return forward
