"""The two stacks and the whole Transformer (figure 1)."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Integer

from impl_flax import params
from impl_flax.cache import NO_CACHE, LayerCache
from impl_flax.embeddings import Embedding, Ids, TiedOutput, count_positions
from impl_flax.layers import States
from impl_flax.masks import Mask, hide_future, padding_mask
from impl_flax.modern.caps import adjust_logits
from impl_flax.modern.heads import TaskHead
from impl_flax.modern.layer import make_layers
from impl_flax.modern.norms import make_norm
from impl_flax.primitives import Linear, peek, shapes_only
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount
from triptych_specs.inputs import check_call, check_memory, check_source, check_target
from triptych_specs.tracing import trace_call
from triptych_specs.weights import Weight, Weights


class Encoder(nnx.Module):
    """The left half of figure 1: source tokens to the states that the decoder attends to."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.embedding = Embedding(config, "encoder", make_norm, rngs=rngs)
        self.layers = nnx.List(make_layers(config, "encoder", rngs=rngs))
        self.norm = make_norm(config, rngs=rngs) if config.final_norm else None

    def __call__(
        self,
        src: Integer[Array, "batch len"],
        mask: Mask,
        positions: Integer[Array, "#batch len"],
        types: Integer[Array, "batch len"] | None = None,
    ) -> States:
        x = self.embedding(src, positions, types)
        for layer in self.layers:
            x = layer(x, mask, positions)
        return x if self.norm is None else self.norm(x)


class Decoder(nnx.Module):
    """The right half of figure 1, up to the output layer."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.embedding = Embedding(config, "decoder", make_norm, rngs=rngs)
        self.layers = nnx.List(make_layers(config, "decoder", rngs=rngs))
        self.norm = make_norm(config, rngs=rngs) if config.final_norm else None

    def __call__(
        self,
        tgt: Integer[Array, "batch len"],
        mask: Mask,
        positions: Integer[Array, "#batch len"],
        memory: Float[Array, "batch src_len d_model"] | None,
        src_mask: Bool[Array, "batch 1 #len src_len"] | None,
        cache: Sequence[LayerCache] = (),
    ) -> States:
        x = self.embedding(tgt, positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, mask, positions, memory, src_mask, cache[index] if cache else NO_CACHE)
        return x if self.norm is None else self.norm(x)


class Transformer(nnx.Module):
    """The model of "Attention Is All You Need", or either half of it."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        if config.has_encoder:
            self.encoder = Encoder(config, rngs=rngs)
        if config.has_decoder:
            self.decoder = Decoder(config, rngs=rngs)
            if config.shares_token_table:
                self.decoder.embedding.tokens = self.encoder.embedding.tokens
        if config.predicts_tokens:
            vocab, bias = config.vocab_size("decoder"), config.output_bias
            self.output = (
                TiedOutput(self.decoder.embedding.tokens, bias)
                if config.ties_output
                else Linear(config.d_model, vocab, use_bias=bias, rngs=rngs)
            )
        self.head = TaskHead(config, rngs=rngs) if config.num_labels else None

    def __call__(
        self,
        src: Integer[Array, "batch src_len"] | None = None,
        tgt: Integer[Array, "batch tgt_len"] | None = None,
        *,
        src_padding: Bool[Array, "batch src_len"] | None = None,
        tgt_padding: Bool[Array, "batch tgt_len"] | None = None,
        src_types: Integer[Array, "batch src_len"] | None = None,
        tgt_positions: Integer[Array, "batch tgt_len"] | None = None,
    ) -> Float[Array, "batch *len width"]:
        """Logits for the token after each of `tgt`; without a decoder, the encoder's states.

        With a task head, they are that head's logits. `src_padding` and `tgt_padding` (True means
        padding) take the place of the config's pad ids.
        """
        check_call(self.config, src, tgt, src_padding, tgt_padding, src_types, tgt_positions)
        result = padding = None
        if src is not None:
            result = self.encode(src, src_padding=src_padding, src_types=src_types)
            padding = padding_mask(src, self.config.src_pad_id, src_padding)
        if tgt is not None:
            result = self.decode(
                tgt, result, padding, tgt_padding=tgt_padding, tgt_positions=tgt_positions
            )
            padding = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        assert result is not None
        assert padding is not None
        return result if self.head is None else self.head(result, padding)

    def encode(
        self,
        src: Integer[Array, "batch src_len"],
        *,
        src_padding: Bool[Array, "batch src_len"] | None = None,
        src_types: Integer[Array, "batch src_len"] | None = None,
    ) -> Float[Array, "batch src_len d_model"]:
        """The encoder's states, which the decoder calls its memory."""
        check_source(self.config, peek, src, src_padding, src_types)
        padding = padding_mask(src, self.config.src_pad_id, src_padding)
        return self.run_encoder(src, padding, count_positions(padding, self.config), src_types)

    def decode(
        self,
        tgt: Integer[Array, "batch tgt_len"],
        memory: Float[Array, "batch src_len d_model"] | None = None,
        src_mask: Bool[Array, "batch 1 1 src_len"] | None = None,
        *,
        tgt_padding: Bool[Array, "batch tgt_len"] | None = None,
        tgt_positions: Integer[Array, "batch tgt_len"] | None = None,
    ) -> Float[Array, "batch tgt_len vocab"]:
        """Logits, given the encoder's states and the source's padding mask."""
        check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        check_memory(self.config, tgt, memory, src_mask)
        padding = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        positions = count_positions(padding, self.config, tgt_positions)
        return self.run_decoder(tgt, padding, positions, memory, src_mask)

    def run_encoder(self, src: Ids, padding: Mask, positions: Ids, types: Ids | None) -> States:
        """The tuned path takes the padding out around this, and around `run_decoder`."""
        return self.encoder(src, padding, positions, types)

    def run_decoder(
        self, tgt: Ids, padding: Mask, positions: Ids, memory: States | None, src_mask: Mask | None
    ) -> Float[Array, "batch len vocab"]:
        return self.predict(self.decoder(tgt, hide_future(padding), positions, memory, src_mask))

    def predict(self, states: States) -> Float[Array, "batch len vocab"]:
        """The top of figure 1: from the decoder's states to logits, if it has an output layer."""
        if not self.config.predicts_tokens:
            return states
        return adjust_logits(self.output(states), self.config)

    def trace(self, src: Any = None, tgt: Any = None, **keywords: Any) -> dict[str, Array]:
        """Every intermediate value of a call, by name, in the order computed."""
        return trace_call(self, src, tgt, **keywords)

    @classmethod
    def from_weights(cls, config: TransformerConfig, weights: Mapping[str, Weight]) -> Self:
        """A model that holds a copy of the weights and computes in their dtype, dropout off."""
        model = shapes_only(cls, config)
        params.load(model, config, weights)
        model.eval()
        return model

    def to_weights(self) -> Weights:
        """A copy of the weights, in the form that every implementation loads."""
        return params.export(self, self.config)


def count_parameters(config: TransformerConfig) -> ParameterCount:
    """Count this implementation's parameters without allocating them."""
    return params.count(shapes_only(Transformer, config))
