"""One step of training (section 5): the label-smoothed loss, its gradients and Adam's update."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from impl_torch.layers import States
from impl_torch.masks import Mask, create_future_mask
from impl_torch.model import Transformer
from triptych_specs.training import PackedBatch, Rows, StepSettings


def create_sentence_mask(queries: Rows, keys: Rows) -> Mask:
    """Hide from each query the padding, and the other sentences of its row."""
    return queries.sentences[:, None, :, None] != keys.sentences[:, None, None, :]


def final_states(model: Transformer, batch: PackedBatch) -> States:
    """What the last stack returns for rows that hold several sentences each.

    A recurrent mixer reads a row as one sequence, so a decoder that has one gets one in each row.
    """
    src, tgt = batch.src, batch.tgt
    memory = src_mask = None
    if src is not None:
        memory = model.encoder(src.ids, create_sentence_mask(src, src), src.positions, src.types)
        if tgt is None:
            return memory
        src_mask = create_sentence_mask(tgt, src)
    assert tgt is not None
    mask = create_sentence_mask(tgt, tgt) | create_future_mask(tgt.ids.shape[1], tgt.ids.device)
    return model.decoder(tgt.ids, mask, tgt.positions, memory, src_mask)


def summed_loss(model: Transformer, batch: PackedBatch, smoothing: float) -> Float[Tensor, ""]:
    """Label-smoothed cross-entropy (section 5.4), summed over all that is not padding.

    An encoder alone has no output layer, so its states stand for logits.
    """
    real = batch.last.sentences != 0
    states = final_states(model, batch)[real][None]
    logits = model.predict(states) if model.config.has_decoder else states
    labels = batch.labels[real].long()
    return F.cross_entropy(logits[0], labels, label_smoothing=smoothing, reduction="sum")


def make_optimizer(
    parameters: Mapping[str, Tensor], settings: StepSettings
) -> torch.optim.Optimizer:
    """Adam (section 5.3), with decoupled weight decay on the matrices."""
    matrices = [p for p in parameters.values() if p.ndim > 1]
    vectors = [p for p in parameters.values() if p.ndim == 1]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    betas = (settings.beta1, settings.beta2)
    return torch.optim.AdamW(groups, betas=betas, eps=settings.epsilon, fused=True)


def train_step(
    loss: Callable[[int], Tensor],
    optimizer: torch.optim.Optimizer,
    learning_rate: float,
    settings: StepSettings,
) -> Float[Tensor, ""]:
    """Update the parameters in place, and return the loss from before that.

    `loss(n)` is micro-batch n's share of the loss. The shares' gradients are added up.
    """
    shares = []
    for part in range(settings.micro_batches):
        share = loss(part)
        share.backward()
        shares.append(share.detach())
    if settings.clip_norm:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()
    return torch.stack(shares).sum()
