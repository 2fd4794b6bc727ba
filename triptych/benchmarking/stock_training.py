"""The peer in training: the same model on PyTorch's stock layers, loss and fused Adam."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Integer
from torch import Tensor, nn

from impl_torch import Transformer
from triptych.benchmarking.stock_layers import stock_stack
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch, Rows, StepSettings
from triptych_specs.weights import Weights

_IGNORED = -100


class StockTrainer(nn.Module):
    """It takes batches of one sentence to a row. The embeddings and the output layer are ours."""

    def __init__(
        self, config: TransformerConfig, weights: Weights, settings: StepSettings, device: str
    ) -> None:
        super().__init__()
        ours = Transformer.from_weights(config, weights)
        self.embeddings = nn.ModuleDict({x: getattr(ours, x).embedding for x in config.stacks})
        self.stacks = nn.ModuleDict({x: stock_stack(config, x, weights) for x in config.stacks})
        self.output = ours.output if config.has_decoder else nn.Identity()
        self.device, self.smoothing = device, settings.label_smoothing
        self.to(device)
        betas = (settings.beta1, settings.beta2)
        self.adam = torch.optim.Adam(self.parameters(), 0, betas, settings.epsilon, fused=True)

    def step(self, batch: PackedBatch, learning_rate: float) -> float:
        with torch.enable_grad():
            loss = self.train()(batch)
            loss.backward()
        self.adam.param_groups[0]["lr"] = learning_rate
        self.adam.step()
        self.adam.zero_grad()
        return loss.item()

    def loss(self, batch: PackedBatch) -> float:
        with torch.enable_grad():  # or PyTorch would take another path than it trains on
            return self.eval()(batch).item()

    def forward(self, batch: PackedBatch) -> Float[Tensor, ""]:
        batch = batch.map(lambda array: torch.as_tensor(array, device=self.device).long())
        src, tgt = batch.src, batch.tgt
        if src is not None:
            padding = src.sentences == 0
            x = self.embeddings["encoder"](src.ids, _positions(src), src.types)
            x = self.stacks["encoder"](x, src_key_padding_mask=padding)
        if tgt is not None:
            # The target's padding lies in the future, so the causal kernel needs no mask for it.
            future = nn.Transformer.generate_square_subsequent_mask(
                tgt.ids.shape[1], tgt.ids.device
            )
            decoder = self.stacks["decoder"]
            y = self.embeddings["decoder"](tgt.ids, _positions(tgt))
            if src is None:
                x = decoder(y, future, is_causal=True)
            else:
                x = decoder(y, x, future, memory_key_padding_mask=padding, tgt_is_causal=True)
        labels = batch.labels.masked_fill(batch.last.sentences == 0, _IGNORED).flatten()
        logits = self.output(x).flatten(0, 1)
        return F.cross_entropy(
            logits, labels, ignore_index=_IGNORED, label_smoothing=self.smoothing
        )


def _positions(rows: Rows) -> Integer[Tensor, "1 len"]:
    return torch.arange(rows.ids.shape[1], device=rows.ids.device)[None]
