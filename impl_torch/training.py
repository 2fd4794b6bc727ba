"""One step of training (section 5): the label-smoothed loss, its gradients and Adam's update."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from impl_torch.attention import MultiHeadAttention
from impl_torch.embeddings import TiedOutput
from impl_torch.layers import States
from impl_torch.masks import Mask, create_future_mask
from impl_torch.model import Transformer
from triptych_specs import training as spec
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch, Rows, StepSettings, TrainingState
from triptych_specs.weights import Weights

_ROWS_OF_LOGITS = 384  # few enough to stay in the cache, and enough for an efficient product


def create_sentence_mask(queries: Rows, keys: Rows) -> Mask:
    """Hide from each query the padding, and the other sentences of its row."""
    return queries.sentences[:, None, :, None] != keys.sentences[:, None, None, :]


def final_states(model: Transformer, batch: PackedBatch) -> States:
    """What the last stack returns for packed rows."""
    src, tgt = batch.src, batch.tgt
    memory = src_mask = None
    if src is not None:
        memory = model.encoder(src.ids, create_sentence_mask(src, src), src.positions, src.types)
        if tgt is None:
            return memory
        src_mask = create_sentence_mask(tgt, src)
    assert tgt is not None
    tgt_mask = create_sentence_mask(tgt, tgt) | create_future_mask(tgt.ids.shape[1], tgt.ids.device)
    return model.decoder(tgt.ids, tgt_mask, memory, src_mask, tgt.positions)


def summed_loss(model: Transformer, batch: PackedBatch, smoothing: float) -> Float[Tensor, ""]:
    """Label-smoothed cross-entropy (section 5.4), summed over all that is not padding.

    For logits z it is logsumexp(z) - (1 - smoothing) z[label] - smoothing mean(z). Only the first
    term needs every logit: the others are linear in the output layer's rows.
    """
    real = batch.last.sentences.flatten().nonzero()[:, 0]
    x = final_states(model, batch).flatten(0, 1).index_select(0, real)
    labels = batch.labels.flatten()[real]
    table, bias = _output_layer(model, x)
    of_label = (x * table.index_select(0, labels)).sum(dim=-1) + bias.index_select(0, labels)
    mean = x @ table.mean(dim=0) + bias.mean()
    log_sum_exp = _SummedLogSumExp.apply(x, table, bias, x.requires_grad)
    return log_sum_exp - ((1 - smoothing) * of_label + smoothing * mean).sum()


class Trainer:
    """A model and its optimiser. In a process group, each process takes a shard of every batch.

    With `tuned` off, attention is the equation of attention.py and not a fused kernel.
    """

    compilations = 0  # PyTorch runs eagerly

    def __init__(
        self,
        config: TransformerConfig,
        state: TrainingState,
        settings: StepSettings,
        device: str = "cpu",
        tuned: bool = True,
    ) -> None:
        self._config, self._settings, self._step = config, settings, state.step
        self._device = device
        grouped = distributed.is_available() and distributed.is_initialized()
        self._shard = distributed.get_rank() if grouped else 0
        self._shards = distributed.get_world_size() if grouped else 1

        self._model = Transformer.from_weights(config, state.weights).to(device)
        self._parameters = dict(self._model.named_parameters())
        self._loss = _Loss(self._model, settings.label_smoothing, tuned)
        self._shared_loss = DistributedDataParallel(self._loss) if grouped else self._loss
        self._noise = lru_cache(maxsize=8)(self._make_noise)
        self._optimizer = self._make_optimizer(state)

    def step(self, batch: PackedBatch, learning_rate: float) -> float:
        """Update the weights. Returns the loss per label from before the update."""
        batch = batch.divisible_by(self._shards)
        offsets = spec.dropout_offsets(self._config, self._settings.seed, self._step)
        noise = self._noise(spec.mask_size(self._config, batch)) if self._config.dropout else None
        dropout = _Masks(noise, iter(offsets.tolist()), self._shard)
        with torch.enable_grad():
            loss = self._shared_loss(self._own_rows(batch), dropout) / batch.num_labels
            # DistributedDataParallel averages over the shards, and these are to be summed.
            (loss * self._shards).backward()
        for name, parameter in self._parameters.items():
            if spec.is_key_bias(name):
                parameter.grad = torch.zeros_like(parameter)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._step += 1
        return self._sum_over_shards(loss.detach())

    def loss(self, batch: PackedBatch) -> float:
        """The loss per label, dropout off."""
        with torch.no_grad():
            loss = self._loss(self._own_rows(batch.divisible_by(self._shards)))
        return self._sum_over_shards(loss) / batch.num_labels

    def gradients(self, batch: PackedBatch) -> tuple[float, Weights]:
        """The loss per label and its gradient for each weight, dropout off."""
        with torch.enable_grad():
            loss = self._loss(batch.map(self._tensor)) / batch.num_labels
            gradients = torch.autograd.grad(loss, list(self._parameters.values()))
        return loss.item(), self._export(gradients)

    def state(self) -> TrainingState:
        """A copy of all that the next step depends on, in the form that either framework loads."""
        moments = [self._optimizer.state[parameter] for parameter in self._parameters.values()]
        return TrainingState(
            self._model.to_weights(),
            self._export(moment["exp_avg"] for moment in moments),
            self._export(moment["exp_avg_sq"] for moment in moments),
            self._step,
        )

    def _make_optimizer(self, state: TrainingState) -> torch.optim.Optimizer:
        settings, parameters = self._settings, self._parameters.values()
        groups = [
            {
                "params": [p for p in parameters if p.ndim > 1],
                "weight_decay": settings.weight_decay,
            },
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        betas = (settings.beta1, settings.beta2)
        optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.epsilon, fused=True)
        for name, parameter in self._parameters.items():
            first, second = state.first_moments[name], state.second_moments[name]
            optimizer.state[parameter] = {
                "step": torch.tensor(state.step, dtype=torch.float32, device=self._device),
                "exp_avg": self._tensor(self._turned(name, first).copy()),
                "exp_avg_sq": self._tensor(self._turned(name, second).copy()),
            }
        return optimizer

    def _make_noise(self, size: int) -> Float[Tensor, "noise"]:
        noise = spec.dropout_noise(self._config.dropout, self._settings.seed, size)
        return torch.from_numpy(noise).to(next(self._model.parameters()))

    def _own_rows(self, batch: PackedBatch) -> PackedBatch:
        return batch.map(lambda array: self._tensor(array).chunk(self._shards)[self._shard])

    def _sum_over_shards(self, loss: Float[Tensor, ""]) -> float:
        if self._shards > 1:
            distributed.all_reduce(loss)
        return loss.item()

    def _tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self._device)

    def _export(self, tensors: Iterable[Tensor]) -> Weights:
        named = zip(self._parameters, tensors, strict=True)
        return {name: self._turned(name, x.numpy(force=True)).copy() for name, x in named}

    def _turned(self, name: str, array: Any) -> Any:
        """Between our (in, out) and nn.Linear's (out, in)."""
        module = self._model.get_submodule(name.rpartition(".")[0])
        return array.T if isinstance(module, nn.Linear) else array


class _Masks:
    """One step's dropout: each call multiplies by the next slice of the noise."""

    def __init__(self, noise: Tensor | None, offsets: Iterator[int], shard: int) -> None:
        self.noise, self.offsets, self.shard = noise, offsets, shard

    def __call__(self, x: States) -> States:
        if self.noise is None:
            return x
        start = next(self.offsets) + self.shard * x.numel()
        return x * self.noise[start : start + x.numel()].view(x.shape)


class _Dropout(nn.Module):
    masks: _Masks | None = None

    def forward(self, x: States) -> States:
        return x if self.masks is None else self.masks(x)


class _Loss(nn.Module):
    """The loss as a module, which DistributedDataParallel needs. It takes the model over."""

    def __init__(self, model: Transformer, smoothing: float, tuned: bool) -> None:
        super().__init__()
        self.model, self.smoothing, self.dropout = model, smoothing, _Dropout()
        for path, module in list(model.named_modules()):
            if isinstance(module, nn.Dropout):
                model.set_submodule(path, self.dropout)
            elif isinstance(module, MultiHeadAttention) and tuned:
                module.__class__ = _FusedAttention

    def forward(self, batch: PackedBatch, masks: _Masks | None = None) -> Float[Tensor, ""]:
        self.dropout.masks = masks
        return summed_loss(self.model, batch, self.smoothing)


class _FusedAttention(MultiHeadAttention):
    """The same attention through PyTorch's fused kernel, whose mask has True for visible."""

    def attend(
        self, x: States, key: Tensor, value: Tensor, mask: Mask, record: Any = None
    ) -> States:
        query = self.split_heads(self.query(x))
        heads = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), ~mask
        )
        return self.output(heads.transpose(1, 2).reshape(x.shape))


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


def _output_layer(
    model: Transformer, x: Tensor
) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, "vocab"]]:
    """A row and a bias for each class. An encoder alone has none: its states stand for logits."""
    if not model.config.has_decoder:
        return torch.eye(x.shape[-1]).to(x), x.new_zeros(x.shape[-1])
    output = model.output
    table = output.tokens.weight if isinstance(output, TiedOutput) else output.weight
    return table, x.new_zeros(len(table)) if output.bias is None else output.bias
