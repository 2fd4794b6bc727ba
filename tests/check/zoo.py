"""PyTorch models in the styles that people write them."""

import torch
from torch import nn
from torch.nn import functional as F

VOCAB, WIDTH, HEADS, CONTEXT = 29, 24, 4, 16


class Head(nn.Module):
    """One head on its own, with keys before queries and a mask buffer."""

    def __init__(self, divisor):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH // HEADS, bias=False) for _ in range(3))
        self.register_buffer("past", torch.ones(CONTEXT, CONTEXT).tril())
        self.divisor = divisor

    def forward(self, x):
        keys, queries, n = self.a(x), self.b(x), x.shape[1]
        scores = (queries @ keys.mT / self.divisor).masked_fill(self.past[:n, :n] == 0, -torch.inf)
        return scores.softmax(-1) @ self.c(x)


class HeadList(nn.Module):
    def __init__(self, divisor=(WIDTH // HEADS) ** 0.5):
        super().__init__()
        self.each = nn.ModuleList(Head(divisor) for _ in range(HEADS))
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.mix(torch.cat([head(x) for head in self.each], -1))


class Packed(nn.Module):
    """One matrix for queries, keys and values: in three blocks, or three for each head."""

    def __init__(self, per_head=False, dropout=0.0):
        super().__init__()
        self.fused, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.per_head, self.dropout, self.n_head = per_head, dropout, HEADS

    def forward(self, x):
        if self.per_head:
            q, k, v = self.fused(x).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        else:
            q, k, v = self.fused(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout)
        return self.mix(y.transpose(1, 2).flatten(2))


class ValuesFirst(nn.Module):
    """Bare (in, out) parameters, used in the order values, keys, queries."""

    def __init__(self):
        super().__init__()
        self.w0, self.w1, self.w2, self.w3 = (nn.Parameter(torch.eye(WIDTH)) for _ in range(4))

    def forward(self, x):
        v, k, q = (
            (x @ w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in (self.w0, self.w1, self.w2)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.linear(y.transpose(1, 2).flatten(2), self.w3)


class ScalarNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.alpha * F.layer_norm(x, (WIDTH,)) + self.bias


class Reader(nn.Module):
    """One stock encoder layer with other norms or a head, whose layer may be kept in any list."""

    def __init__(self, norm=None, head=False, batch_first=True, container=nn.ModuleList):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, batch_first=batch_first)
        if norm:
            layer.norm1, layer.norm2 = norm(), norm()
            layer.activation_relu_or_gelu = 0  # keeps it off the fused path, which needs LayerNorm
        self.layers = container([layer])
        self.head = nn.Linear(WIDTH, VOCAB) if head else nn.Identity()

    def forward(self, ids):
        x = self.words(ids) * WIDTH**0.5 + self.places(torch.arange(ids.shape[1]))
        padding = ids == 0 if self.layers[0].self_attn.batch_first else None
        return self.head(self.layers[0](x, src_key_padding_mask=padding))


class GptBlock(nn.Module):
    def __init__(self, attention, bias, one_norm):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias), nn.Linear(4 * WIDTH, WIDTH, bias)
        self.attention, self.first = attention, nn.LayerNorm(WIDTH, bias=bias)
        self.second = self.first if one_norm else nn.LayerNorm(WIDTH, bias=bias)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Gpt(nn.Module):
    def __init__(self, attention=Packed, bias=True, tied=True, repeat=False, one_norm=False):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        blocks = [GptBlock(attention(), bias, one_norm) for _ in range(2)]
        self.blocks = nn.Sequential(*(blocks[:1] * 2 if repeat else blocks))
        self.last = nn.LayerNorm(WIDTH, bias=bias)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, ids, targets=None):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head(self.last(self.blocks(x))), None
