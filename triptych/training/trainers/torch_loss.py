"""PyTorch's textbook loss, rearranged so that the logits are never all in memory."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from impl_torch import Transformer, training
from impl_torch.embeddings import TiedOutput
from triptych_specs.training import PackedBatch

_ROWS_OF_LOGITS = 384  # few enough to stay in the cache, and enough for an efficient product


def summed_loss(model: Transformer, batch: PackedBatch, smoothing: float) -> Float[Tensor, ""]:
    """For logits z the loss is logsumexp(z) - (1 - smoothing) z[label] - smoothing mean(z).

    Only the first term needs every logit: the others are linear in the output layer's rows.
    """
    config = model.config
    if not config.predicts_tokens or config.logit_cap or config.logit_scale != 1:
        return training.summed_loss(model, batch, smoothing)
    real = batch.last.sentences.flatten().nonzero()[:, 0]
    x = training.final_states(model, batch).flatten(0, 1).index_select(0, real)
    labels = batch.labels.flatten()[real]
    output: Any = model.output
    table = output.tokens.weight if isinstance(output, TiedOutput) else output.weight
    bias = x.new_zeros(len(table)) if output.bias is None else output.bias
    of_label = (x * table.index_select(0, labels)).sum(dim=-1) + bias.index_select(0, labels)
    mean = x @ table.mean(dim=0) + bias.mean()
    log_sum_exp = _SummedLogSumExp.apply(x, table, bias, x.requires_grad)
    return log_sum_exp - ((1 - smoothing) * of_label + smoothing * mean).sum()


class _SummedLogSumExp(torch.autograd.Function):
    """logsumexp(x table^T + bias), summed. Its gradient for the logits is their softmax.

    That is taken at once, a block of rows at a time, so the logits are never all in memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, bias: Tensor, differentiate: bool) -> Tensor:
        total, block = x.new_zeros(()), x.new_empty(min(len(x), _ROWS_OF_LOGITS), len(table))
        of_x, of_table, of_bias = ctx.gradients = [*map(torch.zeros_like, (x, table, bias))]
        for rows, of_rows in zip(
            x.split(_ROWS_OF_LOGITS), of_x.split(_ROWS_OF_LOGITS), strict=True
        ):
            logits = torch.addmm(bias, rows, table.T, out=block[: len(rows)])
            largest = logits.amax(dim=-1)
            softmax = torch.softmax(logits, dim=-1, out=logits)
            total += (largest - softmax.amax(dim=-1).log()).sum()
            if differentiate:
                torch.mm(softmax, table, out=of_rows)
                of_table.addmm_(softmax.T, rows)
                of_bias += softmax.sum(dim=0)
        return total

    @staticmethod
    def backward(ctx: Any, *of_total: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * of_total[0] for gradient in ctx.gradients), None
