"""Flax's trainer. Each device, of any process, takes a shard of every batch."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Integer

from impl_flax import Transformer, training
from impl_flax.layers import States
from impl_flax.modern import balancing
from impl_flax.params import locate
from impl_flax.primitives import check_x64, named_modules, shapes_only, unchanged
from impl_flax.training import Parameters
from triptych.training.dropout import dropout_noise, dropout_offsets, mask_size
from triptych.training.state import TrainingState
from triptych.training.trainers.routers import Routers, has_routers
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch, StepSettings, has_no_gradient
from triptych_specs.weights import Weights

Dropout = Callable[[States], States]


class FlaxTrainer:
    """Without `tuned`, XLA compiles quickly and optimises little."""

    def __init__(
        self,
        config: TransformerConfig,
        state: TrainingState,
        settings: StepSettings,
        device: str = "cpu",
        tuned: bool = True,
    ) -> None:
        self._config, self._settings, self._step = config, settings, state.step
        self._tuned, self.compilations = tuned, 0
        mesh = Mesh(np.array(jax.devices(device)), ("rows",))
        self._shards = mesh.size
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._by_rows = NamedSharding(mesh, PartitionSpec(None, "rows"))

        self._dtype = next(iter(state.weights.values())).dtype
        check_x64(self._dtype)
        self._skeleton = shapes_only(Transformer, config)
        self._parameters = self._import(state.weights)
        self._noise = lru_cache(maxsize=8)(self._make_noise)
        self._optimizer = training.make_optimizer(self._parameters, settings)
        adam, decay = jax.eval_shape(self._optimizer.init, self._parameters)
        count = self._place(np.array(state.step, np.int32), self._whole)
        first, second = self._import(state.first_moments), self._import(state.second_moments)
        self._moments = adam._replace(count=count, mu=first, nu=second), decay
        self._compiled_step = self._compile(self._train_step, donate_argnums=(0, 1))
        self._compiled_loss = self._compile(self._loss, static_argnums=2)
        self._compiled_gradients = self._compile(jax.value_and_grad(self._loss), static_argnums=2)
        self._compiled_counts = self._compile(self._tokens_by_expert)

    def step(self, batch: PackedBatch, learning_rate: float) -> float:
        """Update the weights. Returns the loss per label from before the update."""
        parts = self._settings.micro_batches
        batch = batch.divisible_by(parts * self._shards)
        offsets = dropout_offsets(self._config, self._settings.seed, self._step)
        noise = self._noise(mask_size(self._config, batch)) if self._config.dropout else None
        rate = np.array(learning_rate, self._dtype)
        loss, self._parameters, self._moments = self._compiled_step(
            self._parameters, self._moments, self._sharded(batch, parts), noise, offsets, rate
        )
        self._step += 1
        return float(loss)

    def loss(self, batch: PackedBatch, smoothed: bool = True) -> float:
        """The loss per label, dropout off."""
        smoothing = self._settings.label_smoothing if smoothed else 0.0
        return float(self._compiled_loss(self._parameters, self._sharded(batch), smoothing))

    def gradients(self, batch: PackedBatch) -> tuple[float, Weights]:
        """The loss per label and its gradient for each weight, dropout off."""
        parts, smoothing = self._sharded(batch), self._settings.label_smoothing
        loss, gradients = self._compiled_gradients(self._parameters, parts, smoothing)
        return float(loss), self._export(gradients)

    def tokens_by_expert(self, batch: PackedBatch) -> dict[str, list[int]]:
        """For each layer that has experts, dropout off."""
        counts = self._compiled_counts(self._parameters, self._sharded(batch))
        return {layer: count.tolist() for layer, count in counts.items()}

    def state(self) -> TrainingState:
        """A copy of all that the next step depends on, in the form that either framework loads."""
        adam, _ = self._moments
        weights, first, second = map(self._export, (self._parameters, adam.mu, adam.nu))
        return TrainingState(weights, first, second, self._step)

    def layers(self) -> list[nnx.Module]:
        """For a benchmark to run in less precision. They hold no weights."""
        return [x for stack in self._config.stacks for x in getattr(self._skeleton, stack).layers]

    def _model(self, parameters: Parameters, dropout: Dropout) -> Transformer:
        model = nnx.clone(self._skeleton)
        for name, parameter in parameters.items():
            setattr(*locate(model, name), nnx.Param(parameter))
        for _, module in list(named_modules(model)):
            if hasattr(module, "dropout"):
                module.dropout = dropout
        return model

    def _loss(
        self,
        parameters: Parameters,
        parts: PackedBatch,
        smoothing: float,
        part: Array | int = 0,
        dropout: Dropout = unchanged,
        balancing_weight: float = 0,
        choices: balancing.Choices | None = None,
    ) -> Float[Array, ""]:
        """One micro-batch's share of the loss per label."""
        batch, labels = parts.map(lambda x: x[part]), jnp.count_nonzero(parts.last.sentences)
        model = self._model(parameters, dropout)
        if not balancing_weight:
            return training.summed_loss(model, batch, smoothing) / labels
        routers = Routers(model, self._config, batch, balancing)
        loss = training.summed_loss(routers.model, batch, smoothing) / labels
        return loss + balancing_weight * routers.loss(choices)

    def _routers(
        self, parameters: Parameters, parts: PackedBatch, part: Array | int, dropout: Dropout
    ) -> Routers[Transformer]:
        batch = parts.map(lambda x: x[part])
        routers = Routers(self._model(parameters, dropout), self._config, batch, balancing)
        training.final_states(routers.model, batch)
        return routers

    def _tokens_by_expert(self, parameters: Parameters, parts: PackedBatch) -> dict[str, Array]:
        """In the layers' order. JAX would sort a plain dict by name."""
        return OrderedDict(self._routers(parameters, parts, 0, unchanged).tokens_by_expert())

    def _train_step(
        self,
        parameters: Parameters,
        moments: Any,
        parts: PackedBatch,
        noise: Float[Array, " noise"] | None,
        offsets: Integer[Array, " sites"],
        rate: Float[Array, ""],
    ) -> tuple[Float[Array, ""], Parameters, Any]:
        settings = self._settings
        constants = {n: p for n, p in parameters.items() if has_no_gradient(self._config, n)}
        weight, choices = settings.balancing_weight * has_routers(self._config), None

        def dropout(part: Array) -> Dropout:
            return partial(_drop, noise, iter(offsets), part)

        def count(part: Array) -> Array:
            return self._routers(parameters, parts, part, dropout(part)).choices()

        if weight and settings.micro_batches > 1:  # the loads are the whole batch's
            choices = jax.lax.map(count, jnp.arange(settings.micro_batches)).sum(axis=0)

        def loss(trained: Parameters, part: Array) -> Array:
            every, smoothing = trained | constants, settings.label_smoothing
            return self._loss(every, parts, smoothing, part, dropout(part), weight, choices)

        return training.train_step(loss, self._optimizer, rate, settings, parameters, moments)

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            self.compilations += 1  # Python runs this once for each new shape
            return function(*arguments)

        effort = {} if self._tuned else {"xla_backend_optimization_level": 0}
        return jax.jit(counted, out_shardings=self._whole, compiler_options=effort, **options)

    def _make_noise(self, size: int) -> Float[Array, " noise"]:
        noise = dropout_noise(self._config.dropout, self._settings.seed, size)
        return self._place(noise.astype(self._dtype), self._whole)

    def _sharded(self, batch: PackedBatch, parts: int = 1) -> PackedBatch:
        """Each array as (parts, rows, width), with each part's rows shared among the devices."""
        batch = batch.divisible_by(parts * self._shards)
        return batch.map(lambda x: self._place(x.reshape(parts, -1, x.shape[1]), self._by_rows))

    def _place(self, array: np.ndarray, sharding: NamedSharding) -> Array:
        """Every process has the whole array, and gives its own devices a copy of their part."""
        return jax.make_array_from_callback(array.shape, sharding, lambda at: np.array(array[at]))

    def _import(self, weights: Weights) -> Parameters:
        return {name: self._place(weight, self._whole) for name, weight in weights.items()}

    def _export(self, arrays: Parameters) -> Weights:
        return {name: np.array(array) for name, array in arrays.items()}


def _drop(
    noise: Float[Array, " noise"] | None, offsets: Iterator[Array], part: Array, x: States
) -> States:
    """One micro-batch's dropout: each call multiplies by the next slice of the noise."""
    if noise is None:
        return x
    start = next(offsets) + part * x.size
    return x * jax.lax.dynamic_slice(noise, [start], [x.size]).reshape(x.shape)
