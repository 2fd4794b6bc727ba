"""The paper's model around the stacks of `nn.Transformer`, as a user of PyTorch would write it."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.positions import position_table
from triptych.benchmarking.stock_layers import stock_stack
from triptych_specs.config import TransformerConfig
from triptych_specs.weights import Weight


class StockTransformer(nn.Module):
    positions: Tensor

    def __init__(self, config: TransformerConfig, weights: Mapping[str, Weight]) -> None:
        super().__init__()
        self.scale = math.sqrt(config.d_model)
        self.tokens = nn.Parameter(torch.tensor(weights["encoder.embedding.tokens.weight"]))
        self.register_buffer("positions", torch.tensor(position_table(config)))
        self.encoder = stock_stack(config, "encoder", weights)
        if config.has_decoder:
            self.decoder = stock_stack(config, "decoder", weights)

    def forward(
        self, src: Tensor, tgt: Tensor | None = None, src_padding: Tensor | None = None
    ) -> Tensor:
        memory = self.encoder(self._embed(src), src_key_padding_mask=src_padding)
        if tgt is None:
            return memory
        # The target's padding lies in the future, so the causal kernel needs no mask for it.
        future = nn.Transformer.generate_square_subsequent_mask(tgt.shape[1], tgt.device)
        states = self.decoder(
            self._embed(tgt),
            memory,
            tgt_mask=future,
            tgt_is_causal=True,
            memory_key_padding_mask=src_padding,
        )
        return F.linear(states, self.tokens)

    def _embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.tokens) * self.scale + self.positions[: ids.shape[1]]
