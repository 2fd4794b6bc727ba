"""Llama in Meta's style: complex rotations on permuted weights, a packed projection, and SDPA."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HEADS, KEY_HEADS, HEAD, HIDDEN, VOCAB = 32, 4, 2, 8, 48, 50


def rotate(x: Tensor) -> Tensor:
    rates = 1.0 / 10000 ** (torch.arange(0, HEAD, 2) / HEAD)
    angles = torch.outer(torch.arange(x.shape[2]), rates)
    turns = torch.polar(torch.ones_like(angles), angles)
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, eps=1e-5), nn.RMSNorm(WIDTH, eps=1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        packed = self.qkv(h).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = packed.split([HEADS, KEY_HEADS, KEY_HEADS], dim=1)
        q, k = rotate(q), rotate(k)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        h = h.transpose(1, 2).flatten(2)
        x = x + self.out(h)
        gate, up = self.gate_up(self.norm2(x)).chunk(2, dim=-1)
        h = F.silu(gate) * up
        return x + self.down(h)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return self.head(x)


def interleaved(weight: Tensor) -> Tensor:
    return weight.view(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)


def build(weights: dict[str, Any], dtype: str = "float32") -> nn.Module:
    theirs = {name.removeprefix("model."): torch.tensor(x) for name, x in weights.items()}
    state = {"table": theirs["embed_tokens.weight"], "norm": theirs["norm.weight"]}
    state["head"] = theirs["lm_head.weight"]
    for n in range(3):
        w = {k.split(".")[-2]: x for k, x in theirs.items() if k.startswith(f"layers.{n}.")}
        block = {
            "norm1": w["input_layernorm"],
            "norm2": w["post_attention_layernorm"],
            "qkv": torch.cat([interleaved(w["q_proj"]), interleaved(w["k_proj"]), w["v_proj"]]),
            "out": w["o_proj"],
            "gate_up": torch.cat([w["gate_proj"], w["up_proj"]]),
            "down": w["down_proj"],
        }
        state |= {f"blocks.{n}.{name}": x for name, x in block.items()}
    model = Llama()
    model.load_state_dict({f"{name}.weight": x for name, x in state.items()}, strict=False)
    return model.to(getattr(torch, dtype)).eval()
