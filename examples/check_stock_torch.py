"""Check a model built on stock `torch.nn.Transformer`.

It is correct. Its one surprise is the LayerNorm that PyTorch puts after each stack.
"""

import math

import torch
from torch import nn

import triptych

PAD = 0


class Translator(nn.Module):
    def __init__(self, src_vocab=50, tgt_vocab=60, width=32, **options):
        super().__init__()
        self.source_words = nn.Embedding(src_vocab, width)
        self.target_words = nn.Embedding(tgt_vocab, width)
        self.core = nn.Transformer(width, 4, 2, 2, 48, **{"batch_first": True, **options})
        self.generator = nn.Linear(width, tgt_vocab)
        angles = torch.outer(torch.arange(128.0), 1e4 ** -(torch.arange(0, width, 2) / width))
        self.register_buffer("waves", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def embed(self, table, ids):
        return table(ids) * math.sqrt(table.embedding_dim) + self.waves[: ids.shape[1]]

    def forward(self, src, tgt):
        states = self.core(
            self.embed(self.source_words, src),
            self.embed(self.target_words, tgt),
            tgt_mask=torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool).triu(1),
            src_key_padding_mask=src == PAD,
            tgt_key_padding_mask=tgt == PAD,
            memory_key_padding_mask=src == PAD,
        )
        return self.generator(states)


if __name__ == "__main__":
    print(triptych.check_module(Translator(), call=lambda model, src, tgt: model(src, tgt)))
