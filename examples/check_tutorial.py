"""Check a model written the way that tutorials write it.

It differs from the paper in five ways. Four are choices: pre-norm, final norms, an epsilon of 1e-6
and log-probabilities in place of logits. One is not: a LayerNorm built on `std`.
"""

import math

import torch
from torch import nn

import triptych

WIDTH, HEADS, PAD = 32, 4, 0


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(WIDTH))
        self.beta = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.gamma * centred / (x.std(-1, keepdim=True) + 1e-6) + self.beta


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, source, visible):
        q, k, v = (
            linear(y).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for linear, y in zip(self.maps, (x, source, source), strict=False)
        )
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -1e9)
        self.last_weights = scores.softmax(-1)  # kept for plotting
        return self.maps[3]((self.last_weights @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, attentions):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.ReLU(), nn.Linear(48, WIDTH))
        self.attentions = nn.ModuleList(Attention() for _ in range(attentions))
        self.norms = nn.ModuleList(Norm() for _ in range(attentions + 1))
        self.drop = nn.Dropout(0.1)

    def forward(self, x, visible, memory=None, memory_visible=None):
        h = self.norms[0](x)
        x = x + self.drop(self.attentions[0](h, h, visible))
        if memory is not None:
            x = x + self.drop(self.attentions[1](self.norms[1](x), memory, memory_visible))
        return x + self.drop(self.mlp(self.norms[-1](x)))


class Stack(nn.Module):
    def __init__(self, vocab, attentions):
        super().__init__()
        self.words = nn.Embedding(vocab, WIDTH)
        self.layers = nn.ModuleList(Layer(attentions) for _ in range(2))
        self.last_norm = Norm()

    def forward(self, ids, *context):
        rates = torch.exp(-math.log(10000) * torch.arange(0, WIDTH, 2) / WIDTH)
        angles = torch.arange(ids.shape[1])[:, None] * rates
        waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        x = self.words(ids) * math.sqrt(WIDTH) + waves
        for layer in self.layers:
            x = layer(x, *context)
        return self.last_norm(x)


class Tutorial(nn.Module):
    def __init__(self, src_vocab=11, tgt_vocab=11):
        super().__init__()
        self.reader, self.writer = Stack(src_vocab, 1), Stack(tgt_vocab, 2)
        self.project = nn.Linear(WIDTH, tgt_vocab)

    def forward(self, src, tgt, src_visible, tgt_visible):
        memory = self.reader(src, src_visible)
        return self.project(self.writer(tgt, tgt_visible, memory, src_visible)).log_softmax(-1)


def call(model, src, tgt):
    past = torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool).tril()
    return model(src, tgt, (src != PAD)[:, None, None], (tgt != PAD)[:, None, None] & past)


if __name__ == "__main__":
    print(triptych.check_module(Tutorial(), call=call))
