"""One step of training (section 5): the label-smoothed loss, its gradients and Adam's update."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from impl_flax.layers import States
from impl_flax.masks import Mask, create_future_mask
from impl_flax.model import Transformer
from triptych_specs.training import PackedBatch, Rows, StepSettings

Parameters = dict[str, Float[Array, "..."]]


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
    mask = create_sentence_mask(tgt, tgt) | create_future_mask(tgt.ids.shape[1])
    return model.decoder(tgt.ids, mask, tgt.positions, memory, src_mask)


def summed_loss(model: Transformer, batch: PackedBatch, smoothing: float) -> Float[Array, ""]:
    """Label-smoothed cross-entropy (section 5.4), summed over all that is not padding.

    An encoder alone has no output layer, so its states stand for logits.
    """
    real = batch.last.sentences != 0
    states = final_states(model, batch)  # compiled shapes are fixed, so the padding stays in
    logits = model.predict(states) if model.config.has_decoder else states
    of_labels = jnp.take_along_axis(logits, batch.labels[..., None], axis=-1)[..., 0]
    expected = (1 - smoothing) * of_labels + smoothing * logits.mean(axis=-1)
    return (jax.nn.logsumexp(logits, axis=-1) - expected).sum(where=real)


def make_optimizer(parameters: Parameters, settings: StepSettings) -> optax.GradientTransformation:
    """Adam (section 5.3), with decoupled weight decay on the matrices."""
    matrices = {name: parameter.ndim > 1 for name, parameter in parameters.items()}
    return optax.chain(
        optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon),
        optax.add_decayed_weights(settings.weight_decay, mask=matrices),
    )


def train_step(
    loss: Callable[[Parameters, Array], Array],
    optimizer: optax.GradientTransformation,
    learning_rate: Float[Array, ""],
    settings: StepSettings,
    parameters: Parameters,
    moments: optax.OptState,
) -> tuple[Float[Array, ""], Parameters, optax.OptState]:
    """Return the loss from before the update, and the new parameters and moments.

    `loss(parameters, n)` is micro-batch n's share of the loss. The shares' gradients are added up.
    """

    def add(total: Parameters, part: Array) -> tuple[Parameters, Array]:
        share, gradients = jax.value_and_grad(loss)(parameters, part)
        return jax.tree.map(jnp.add, total, gradients), share

    zeros = jax.tree.map(jnp.zeros_like, parameters)
    gradients, shares = jax.lax.scan(add, zeros, jnp.arange(settings.micro_batches))
    if settings.clip_norm:
        # PyTorch adds 1e-6 to the norm, and optax.clip_by_global_norm does not.
        factor = jnp.minimum(1, settings.clip_norm / (optax.tree.norm(gradients) + 1e-6))
        gradients = jax.tree.map(lambda gradient: factor * gradient, gradients)
    directions, moments = optimizer.update(gradients, moments, parameters)
    parameters = jax.tree.map(lambda p, step: p - learning_rate * step, parameters, directions)
    return shares.sum(), parameters, moments
