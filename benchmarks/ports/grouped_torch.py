"""Mixtral as an engine runs it: query heads in groups, and tokens sorted by their expert."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

KEY_HEADS, GROUP, HEAD, CHOSEN = 2, 2, 8, 2


def rotate(x: Tensor) -> Tensor:
    angles = torch.arange(x.shape[-2])[:, None] / 1e6 ** (torch.arange(4) / 4)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attention(x: Tensor, w: dict[str, Tensor]) -> Tensor:
    q, k, v = (F.linear(x, w[f"self_attn.{name}_proj.weight"]) for name in "qkv")
    q = q.unflatten(-1, (KEY_HEADS, GROUP, HEAD)).permute(0, 2, 3, 1, 4)
    k, v = (part.unflatten(-1, (KEY_HEADS, 1, HEAD)).permute(0, 2, 3, 1, 4) for part in (k, v))
    scores = rotate(q) @ rotate(k).mT
    scores = scores * HEAD**-0.5 + torch.full(scores.shape[-2:], -torch.inf, dtype=x.dtype).triu(1)
    heads = scores.softmax(-1) @ v
    return F.linear(heads.permute(0, 3, 1, 2, 4).flatten(2), w["self_attn.o_proj.weight"])


def experts(x: Tensor, w: dict[str, Tensor]) -> Tensor:
    votes, chosen = F.linear(x, w["mlp.gate.weight"]).topk(CHOSEN)
    shares = votes.softmax(-1)
    order = chosen.flatten().argsort()
    rows, owners = x[order // CHOSEN], chosen.flatten()[order]
    gate, up = (w["mlp.experts.gate_up_proj"][owners] @ rows[..., None]).chunk(2, 1)
    hidden = F.silu(gate) * up
    results = (w["mlp.experts.down_proj"][owners] @ hidden)[..., 0]
    results = results[order.argsort()].unflatten(0, (-1, CHOSEN))
    return (results * shares[..., None]).sum(1)


def build(weights: dict[str, Any], dtype: str = "float32") -> Callable[..., Any]:
    w = {k: torch.tensor(x).to(getattr(torch, dtype)) for k, x in weights.items()}
    layers = [{k[15:]: x for k, x in w.items() if f"layers.{n}." in k} for n in range(2)]

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, gain.shape, gain, 1e-5)

    def forward(ids: Tensor) -> Tensor:
        x = w["model.embed_tokens.weight"][ids]
        for layer in layers:
            x = x + attention(norm(x, layer["input_layernorm.weight"]), layer)
            h = norm(x, layer["post_attention_layernorm.weight"])
            x = x + experts(h.flatten(0, 1), layer).view_as(x)
        return F.linear(norm(x, w["model.norm.weight"]), w["lm_head.weight"])

    return forward
