"""One step of training (section 5): the label-smoothed loss, its gradients and Adam's update."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Integer

from impl_flax.attention import MultiHeadAttention
from impl_flax.embeddings import TiedOutput
from impl_flax.layers import States
from impl_flax.masks import Mask, create_future_mask
from impl_flax.model import Transformer
from impl_flax.primitives import HIGHEST
from triptych_specs import training as spec
from triptych_specs.config import TransformerConfig
from triptych_specs.training import PackedBatch, Rows, StepSettings, TrainingState
from triptych_specs.weights import Weights

Parameters = dict[str, Float[Array, "..."]]

_einsum = partial(jnp.einsum, precision=HIGHEST)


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
    tgt_mask = create_sentence_mask(tgt, tgt) | create_future_mask(tgt.ids.shape[1])
    return model.decoder(tgt.ids, tgt_mask, memory, src_mask, tgt.positions)


def summed_loss(model: Transformer, batch: PackedBatch, smoothing: float) -> Float[Array, ""]:
    """Label-smoothed cross-entropy (section 5.4), summed over all that is not padding.

    For logits z it is logsumexp(z) - (1 - smoothing) z[label] - smoothing mean(z). Only the first
    term needs every logit: the others are linear in the output layer's rows.
    """
    real = batch.last.sentences.ravel() != 0  # compiled shapes are fixed, so padding stays in
    x = final_states(model, batch).reshape(real.size, -1)
    labels = batch.labels.ravel()
    table, bias = _output_layer(model, x)
    of_label = (x * table[labels]).sum(axis=-1) + bias[labels]
    mean = (x * table.mean(axis=0)).sum(axis=-1) + bias.mean()
    losses = _log_sum_exp(x, table, bias) - (1 - smoothing) * of_label - smoothing * mean
    return losses.sum(where=real)


class Trainer:
    """A model and its optimiser. Each device, of any process, takes a shard of every batch.

    With `tuned` off, attention is the equation of attention.py, differentiated by JAX.
    """

    def __init__(
        self,
        config: TransformerConfig,
        state: TrainingState,
        settings: StepSettings,
        device: str = "cpu",
        tuned: bool = True,
    ) -> None:
        self._config, self._settings, self._step = config, settings, state.step
        self._tuned = tuned
        self.compilations = 0
        mesh = Mesh(np.array(jax.devices(device)), ("rows",))
        self._shards = mesh.size
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._by_rows = NamedSharding(mesh, PartitionSpec("rows"))

        model = Transformer.from_weights(config, state.weights)
        parameters = nnx.state(model, nnx.Param)
        self._graph, self._rest = nnx.graphdef(model), nnx.state(model, nnx.Not(nnx.Param))
        self._structure = jax.tree.structure(parameters)
        self._names = [_name(config, path) for path, _ in nnx.to_flat_state(parameters)]
        self._parameters = self._import(state.weights)
        self._dtype = next(iter(state.weights.values())).dtype
        self._noise = lru_cache(maxsize=8)(self._make_noise)
        self._adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
        self._moments = optax.ScaleByAdamState(
            self._place(np.array(state.step, np.int32), self._whole),
            self._import(state.first_moments),
            self._import(state.second_moments),
        )
        self._compiled_update = self._compile(self._update, donate_argnums=(0, 1))
        self._compiled_loss = self._compile(self._loss)
        self._compiled_gradients = self._compile(jax.value_and_grad(self._loss))

    def step(self, batch: PackedBatch, learning_rate: float) -> float:
        """Update the weights. Returns the loss per label from before the update."""
        batch = batch.divisible_by(self._shards)
        offsets = spec.dropout_offsets(self._config, self._settings.seed, self._step)
        noise = self._noise(spec.mask_size(self._config, batch)) if self._config.dropout else None
        rate = np.array(learning_rate, self._dtype)
        self._parameters, self._moments, loss = self._compiled_update(
            self._parameters, self._moments, self._sharded(batch), noise, offsets, rate
        )
        self._step += 1
        return float(loss)

    def loss(self, batch: PackedBatch) -> float:
        """The loss per label, dropout off."""
        return float(self._compiled_loss(self._parameters, self._sharded(batch)))

    def gradients(self, batch: PackedBatch) -> tuple[float, Weights]:
        """The loss per label and its gradient for each weight, dropout off."""
        loss, gradients = self._compiled_gradients(self._parameters, self._sharded(batch))
        return float(loss), self._export(gradients)

    def state(self) -> TrainingState:
        """A copy of all that the next step depends on, in the form that either framework loads."""
        return TrainingState(
            self._export(self._parameters),
            self._export(self._moments.mu),
            self._export(self._moments.nu),
            self._step,
        )

    def _loss(
        self, parameters: Parameters, batch: PackedBatch, dropout: "_Masks | None" = None
    ) -> Float[Array, ""]:
        state = jax.tree.unflatten(self._structure, [parameters[name] for name in self._names])
        model = nnx.merge(self._graph, state, self._rest, copy=True)
        for _, module in list(nnx.iter_modules(model)):
            if dropout is not None and hasattr(module, "dropout"):
                module.dropout = dropout
            if isinstance(module, MultiHeadAttention) and self._tuned:
                object.__setattr__(module, "__class__", _FusedAttention)
        loss = summed_loss(model, batch, self._settings.label_smoothing)
        return loss / jnp.count_nonzero(batch.last.sentences)

    def _update(
        self,
        parameters: Parameters,
        moments: Any,
        batch: PackedBatch,
        noise: Float[Array, "noise"] | None,
        offsets: Integer[Array, "sites"],
        rate: Float[Array, ""],
    ) -> tuple[Parameters, Any, Float[Array, ""]]:
        loss, gradients = jax.value_and_grad(self._loss)(
            parameters, batch, _Masks(noise, iter(offsets))
        )
        gradients |= {n: jnp.zeros_like(g) for n, g in gradients.items() if spec.is_key_bias(n)}
        directions, moments = self._adam.update(gradients, moments)
        decay = self._settings.weight_decay
        parameters = jax.tree.map(
            lambda p, direction: p - rate * (direction + decay * (p.ndim > 1) * p),
            parameters,
            directions,
        )
        return parameters, moments, loss

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            self.compilations += 1  # Python runs this once for each new shape
            return function(*arguments)

        # Untuned code is run once or twice, so it is better quickly made than quick.
        effort = {} if self._tuned else {"xla_backend_optimization_level": 0}
        return jax.jit(counted, out_shardings=self._whole, compiler_options=effort, **options)

    def _make_noise(self, size: int) -> Float[Array, "noise"]:
        noise = spec.dropout_noise(self._config.dropout, self._settings.seed, size)
        return self._place(noise.astype(self._dtype), self._whole)

    def _sharded(self, batch: PackedBatch) -> PackedBatch:
        return batch.divisible_by(self._shards).map(lambda x: self._place(x, self._by_rows))

    def _place(self, array: np.ndarray, sharding: NamedSharding) -> Array:
        """Every process has the whole array, and gives its own devices a copy of their part."""
        return jax.make_array_from_callback(array.shape, sharding, lambda at: np.array(array[at]))

    def _import(self, weights: Weights) -> Parameters:
        return {name: self._place(weight, self._whole) for name, weight in weights.items()}

    def _export(self, arrays: Any) -> Weights:
        return {name: np.array(array) for name, array in arrays.items()}


class _Masks:
    """One step's dropout: each call multiplies by the next slice of the noise."""

    def __init__(self, noise: Array | None, offsets: Iterator[Array]) -> None:
        self.noise, self.offsets = noise, offsets

    def __call__(self, x: States) -> States:
        if self.noise is None:
            return x
        return x * jax.lax.dynamic_slice(self.noise, [next(self.offsets)], [x.size]).reshape(
            x.shape
        )


class _FusedAttention(MultiHeadAttention):
    """The same attention, with a backward pass that goes over the scores once."""

    def attend(self, x: States, key: Array, value: Array, mask: Mask, record: Any = None) -> States:
        query = self.split_heads(self.query(x)) / math.sqrt(key.shape[-1])
        heads = _attention(query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), mask)
        return self.output(heads.swapaxes(1, 2).reshape(x.shape))


@jax.custom_vjp
def _attention(query: Array, key: Array, value: Array, mask: Mask) -> Array:
    return _attention_forward(query, key, value, mask)[0]


def _attention_forward(query: Array, key: Array, value: Array, mask: Mask) -> tuple[Array, Any]:
    # Only padding can be left without a visible key, and what it gets reaches no loss.
    scores = jnp.where(mask, jnp.finfo(query.dtype).min, _einsum("bhqd,bhkd->bhqk", query, key))
    weights = jax.nn.softmax(scores, axis=-1)
    heads = _einsum("bhqk,bhkd->bhqd", weights, value)
    return heads, (query, key, value, weights, heads)


def _attention_backward(saved: Any, of_heads: Array) -> tuple[Array, Array, Array, None]:
    query, key, value, weights, heads = saved
    of_weights = _einsum("bhqd,bhkd->bhqk", of_heads, value)
    of_scores = weights * (of_weights - (of_heads * heads).sum(axis=-1, keepdims=True))
    of_query = _einsum("bhqk,bhkd->bhqd", of_scores, key)
    of_key = _einsum("bhqk,bhqd->bhkd", of_scores, query)
    return of_query, of_key, _einsum("bhqk,bhqd->bhkd", weights, of_heads), None


_attention.defvjp(_attention_forward, _attention_backward)


def _log_sum_exp(x: Array, table: Array, bias: Array) -> Float[Array, "labels"]:
    return jax.nn.logsumexp(_einsum("nd,vd->nv", x, table) + bias, axis=-1)


def _output_layer(
    model: Transformer, x: Array
) -> tuple[Float[Array, "vocab d_model"], Float[Array, "vocab"]]:
    """A row and a bias for each class. An encoder alone has none: its states stand for logits."""
    if not model.config.has_decoder:
        return jnp.eye(x.shape[-1], dtype=x.dtype), jnp.zeros(x.shape[-1], x.dtype)
    output = model.output
    table = output.tokens.embedding[...] if isinstance(output, TiedOutput) else output.kernel[...].T
    return table, jnp.zeros(len(table), x.dtype) if output.bias is None else output.bias[...]


def _name(config: TransformerConfig, path: tuple[Any, ...]) -> str:
    """Our name for a parameter. Flax files a shared table under the decoder, which sorts first."""
    name = ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])
    if config.shares_token_table and name == "decoder.embedding.tokens.weight":
        return "encoder.embedding.tokens.weight"
    return name
