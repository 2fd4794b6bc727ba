"""PyTorch's own TransformerEncoder and TransformerDecoder, which `nn.Transformer` is made of.

They are built apart because `nn.Transformer` adds final norms, which the paper's model lacks.
Only the paper's design is covered: another config fails the check of its output.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared.config import Stack, TransformerConfig
from shared.weights import Weight
from triptych.benchmarking.positions import position_table


class StockTransformer(nn.Module):
    positions: Tensor

    def __init__(self, config: TransformerConfig, weights: Mapping[str, Weight]) -> None:
        super().__init__()
        self.scale = math.sqrt(config.d_model)
        self.tokens = nn.Parameter(torch.tensor(weights["encoder.embedding.tokens.weight"]))
        self.register_buffer("positions", torch.tensor(position_table(config)))
        sizes = config.d_model, config.num_heads, config.d_ff
        encoder_layer = nn.TransformerEncoderLayer(*sizes, batch_first=True)
        self.encoder = nn.TransformerEncoder(encoder_layer, config.num_encoder_layers)
        _load(self.encoder, "encoder", weights)
        if config.has_decoder:
            decoder_layer = nn.TransformerDecoderLayer(*sizes, batch_first=True)
            self.decoder = nn.TransformerDecoder(decoder_layer, config.num_decoder_layers)
            _load(self.decoder, "decoder", weights)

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


def _load(module: Any, stack: Stack, weights: Mapping[str, Weight]) -> None:
    attentions = {"self_attention": "self_attn"}
    if stack == "decoder":
        attentions["cross_attention"] = "multihead_attn"
    names = {"feed_forward.hidden": "linear1", "feed_forward.output": "linear2"}
    names |= {f"{ours}.output": f"{theirs}.out_proj" for ours, theirs in attentions.items()}
    for number, sublayer in enumerate([*attentions, "feed_forward"], start=1):
        names[f"{sublayer}_norm"] = f"norm{number}"

    for index, layer in enumerate(module.layers):
        prefix, state = f"{stack}.layers.{index}", {}
        for part in ("weight", "bias"):
            for ours, theirs in names.items():
                state[f"{theirs}.{part}"] = weights[f"{prefix}.{ours}.{part}"].T
            for ours, theirs in attentions.items():
                three = [
                    weights[f"{prefix}.{ours}.{x}.{part}"].T for x in ("query", "key", "value")
                ]
                state[f"{theirs}.in_proj_{part}"] = np.concatenate(three)
        layer.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
