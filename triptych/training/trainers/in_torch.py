"""PyTorch's trainer. In a process group, each process takes a shard of every batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as distributed
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from impl_torch import Transformer, training
from impl_torch.fast.leaves import swap_kernel
from impl_torch.layers import States
from impl_torch.modern import balancing
from triptych.training.dropout import dropout_noise, dropout_offsets, mask_size
from triptych.training.state import TrainingState
from triptych.training.trainers import torch_loss
from triptych.training.trainers.routers import Routers, has_routers
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch, StepSettings, has_no_gradient
from triptych_specs.weights import Weights


class TorchTrainer:
    """With `tuned`, attention's kernel is PyTorch's fused one, and the logits come in blocks."""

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

        self._model = model = Transformer.from_weights(config, state.weights).to(device)
        self._parameters = dict(model.named_parameters()) | dict(model.named_buffers())
        self._matrices = {f"{n}.weight" for n, m in model.named_modules() if type(m) is nn.Linear}
        self._loss = _Loss(model, tuned)
        self._shared_loss = DistributedDataParallel(self._loss) if grouped else self._loss
        self._not_exchanging = getattr(self._shared_loss, "no_sync", nullcontext)
        self._noise = lru_cache(maxsize=8)(self._make_noise)
        self._optimizer = self._make_optimizer(state)

    def step(self, batch: PackedBatch, learning_rate: float) -> float:
        """Update the weights. Returns the loss per label from before the update."""
        settings, pieces = self._settings, self._settings.micro_batches * self._shards
        batch = batch.divisible_by(pieces)
        offsets = dropout_offsets(self._config, settings.seed, self._step).tolist()
        noise = self._noise(mask_size(self._config, batch)) if self._config.dropout else None

        def inputs(part: int) -> tuple[PackedBatch, _Masks | None]:
            piece = part * self._shards + self._shard
            masks = None if noise is None else _Masks(noise, iter(offsets), piece)
            return self._rows(batch, piece, pieces), masks

        # The cross-entropy is a sum over the labels until it is divided below.
        weight = settings.balancing_weight * has_routers(self._config) * batch.num_labels
        choices = None
        if weight and pieces > 1:  # the loads are the whole batch's, so they are counted first
            parts = map(inputs, range(settings.micro_batches))
            counts = [self._loss.routers(*part).choices() for part in parts]
            choices = self._sum_over_shards(torch.stack(counts).sum(dim=0))

        def loss(part: int) -> Tensor:
            rows, masks = inputs(part)
            # The processes exchange their gradients once, when the last part's have been added.
            with nullcontext() if part + 1 == settings.micro_batches else self._not_exchanging():
                summed = self._shared_loss(rows, settings.label_smoothing, masks, weight, choices)
            # DistributedDataParallel averages over the shards, and these are to be summed.
            return summed / batch.num_labels * self._shards

        with torch.enable_grad():
            value = training.train_step(loss, self._optimizer, learning_rate, settings)
        self._step += 1
        return self._sum_over_shards(value).item() / self._shards

    def loss(self, batch: PackedBatch, smoothed: bool = True) -> float:
        """The loss per label, dropout off."""
        rows = self._rows(batch.divisible_by(self._shards), self._shard, self._shards)
        with torch.no_grad():
            loss = self._loss(rows, self._settings.label_smoothing if smoothed else 0.0)
        return self._sum_over_shards(loss).item() / batch.num_labels

    def gradients(self, batch: PackedBatch) -> tuple[float, Weights]:
        """The loss per label and its gradient for each weight, dropout off."""
        with torch.enable_grad():
            summed = self._loss(batch.map(self._tensor), self._settings.label_smoothing)
            loss = summed / batch.num_labels
            loss.backward()
        gradients = [
            torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters.values()
        ]
        self._model.zero_grad()
        return loss.item(), self._export(gradients)

    def tokens_by_expert(self, batch: PackedBatch) -> dict[str, list[int]]:
        """For each layer that has experts, dropout off."""
        rows = self._rows(batch.divisible_by(self._shards), self._shard, self._shards)
        counts = self._loss.routers(rows).tokens_by_expert()
        return {layer: self._sum_over_shards(x).tolist() for layer, x in counts.items()}

    def state(self) -> TrainingState:
        """A copy of all that the next step depends on, in the form that either framework loads."""
        moments = [self._optimizer.state[parameter] for parameter in self._parameters.values()]
        return TrainingState(
            self._export(self._parameters.values()),
            self._export(moment["exp_avg"] for moment in moments),
            self._export(moment["exp_avg_sq"] for moment in moments),
            self._step,
        )

    def layers(self) -> list[nn.Module]:
        """For a benchmark to compile, or to run in less precision."""
        return [x for stack in self._config.stacks for x in getattr(self._model, stack).layers]

    def _make_optimizer(self, state: TrainingState) -> torch.optim.Optimizer:
        trained = {
            n: p for n, p in self._parameters.items() if not has_no_gradient(self._config, n)
        }
        optimizer = training.make_optimizer(trained, self._settings)
        for name, parameter in self._parameters.items():
            first, second = state.first_moments[name], state.second_moments[name]
            optimizer.state[parameter] = {
                "step": torch.tensor(state.step, dtype=torch.float32, device=self._device),
                "exp_avg": self._tensor(self._turned(name, first).copy()),
                "exp_avg_sq": self._tensor(self._turned(name, second).copy()),
            }
        return optimizer

    def _make_noise(self, size: int) -> Float[Tensor, " noise"]:
        noise = dropout_noise(self._config.dropout, self._settings.seed, size)
        return torch.from_numpy(noise).to(next(self._model.parameters()))

    def _rows(self, batch: PackedBatch, piece: int, pieces: int) -> PackedBatch:
        return batch.map(lambda array: self._tensor(array).chunk(pieces)[piece])

    def _sum_over_shards(self, own: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        if self._shards > 1:
            distributed.all_reduce(own)
        return own

    def _tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self._device)

    def _export(self, tensors: Iterable[Tensor]) -> Weights:
        named = zip(self._parameters, tensors, strict=True)
        return {name: self._turned(name, x.numpy(force=True)).copy() for name, x in named}

    def _turned(self, name: str, array: Any) -> Any:
        """Between our (in, out) and nn.Linear's (out, in)."""
        return array.T if name in self._matrices else array


class _Masks:
    """Dropout for one of a batch's equal pieces: each call takes the next slice of the noise."""

    def __init__(self, noise: Float[Tensor, " noise"], offsets: Iterator[int], piece: int) -> None:
        self.noise, self.offsets, self.piece = noise, offsets, piece

    def __call__(self, x: States) -> States:
        start = next(self.offsets) + self.piece * x.numel()
        return x * self.noise[start : start + x.numel()].view(x.shape)


class _Dropout(nn.Module):
    masks: Callable[[States], States] | None = None

    def forward(self, x: States) -> States:
        return x if self.masks is None else self.masks(x)


class _Loss(nn.Module):
    """The loss as a module, which DistributedDataParallel needs. It takes the model over."""

    def __init__(self, model: Transformer, tuned: bool) -> None:
        super().__init__()
        self.model, self.dropout = model, _Dropout()
        self.summed_loss = torch_loss.summed_loss if tuned else training.summed_loss
        for path, module in list(model.named_modules()):
            if isinstance(module, nn.Dropout):
                model.set_submodule(path, self.dropout)
            elif tuned:
                swap_kernel(module)

    def forward(
        self,
        batch: PackedBatch,
        smoothing: float,
        masks: _Masks | None = None,
        balancing_weight: float = 0,
        choices: balancing.Choices | None = None,
    ) -> Float[Tensor, ""]:
        self.dropout.masks = masks
        if not balancing_weight:
            return self.summed_loss(self.model, batch, smoothing)
        routers = Routers(self.model, self.model.config, batch, balancing)
        loss = self.summed_loss(routers.model, batch, smoothing)
        return loss + balancing_weight * routers.loss(choices)

    @torch.no_grad()
    def routers(self, batch: PackedBatch, masks: _Masks | None = None) -> Routers[Transformer]:
        self.dropout.masks = masks
        routers = Routers(self.model, self.model.config, batch, balancing)
        training.final_states(routers.model, batch)
        return routers
