"""The two stacks and the whole Transformer (figure 1)."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Integer, Shaped

from impl_flax import params
from impl_flax.embeddings import Embedding, Ids, TiedOutput
from impl_flax.layers import CrossMask, DecoderLayer, EncoderLayer, Memory, SourceMask, States
from impl_flax.masks import Mask, create_future_mask, create_padding_mask
from impl_flax.primitives import LayerNorm, Linear, check_x64, named_modules
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount
from triptych_specs.inputs import check_call, check_memory, check_source, check_target
from triptych_specs.tracing import Record, Recorder, no_record
from triptych_specs.weights import Weight, Weights

SourceIds = Integer[Array, "batch src_len"]
TargetIds = Integer[Array, "batch tgt_len"]
SourcePadding = Bool[Array, "batch src_len"]
TargetPadding = Bool[Array, "batch tgt_len"]
Logits = Float[Array, "batch tgt_len vocab"]


class Encoder(nnx.Module):
    """The left half of figure 1: source tokens to the states that the decoder attends to."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        depth = config.num_encoder_layers
        self.embedding = Embedding(config, "encoder", rngs=rngs)
        self.layers = nnx.List([EncoderLayer(config, rngs=rngs) for _ in range(depth)])
        self.norm = LayerNorm(config, rngs=rngs) if config.final_norm else None

    def __call__(
        self,
        src: Ids,
        src_mask: Mask,
        positions: Ids | None = None,
        types: Ids | None = None,
        record: Record = no_record,
    ) -> States:
        x = self.embedding(src, positions, types, record)
        for layer in self.layers:
            x = layer(x, src_mask, record)
        return record(self, x if self.norm is None else self.norm(x))


class Decoder(nnx.Module):
    """The right half of figure 1, up to the output layer."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        depth = config.num_decoder_layers
        self.embedding = Embedding(config, "decoder", rngs=rngs)
        self.layers = nnx.List([DecoderLayer(config, rngs=rngs) for _ in range(depth)])
        self.norm = LayerNorm(config, rngs=rngs) if config.final_norm else None

    def __call__(
        self,
        tgt: Ids,
        tgt_mask: Mask,
        memory: Memory | None,
        src_mask: CrossMask | None,
        positions: Ids | None = None,
        record: Record = no_record,
    ) -> States:
        x = self.embedding(tgt, positions, None, record)
        for layer in self.layers:
            x = layer(x, tgt_mask, memory, src_mask, record)
        return record(self, x if self.norm is None else self.norm(x))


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
            vocab, bias = config.vocab_size("decoder"), config.output_bias
            self.output = (
                Linear(config.d_model, vocab, use_bias=bias, rngs=rngs)
                if config.tie_embeddings == "none"
                else TiedOutput(self.decoder.embedding.tokens, bias)
            )

    def __call__(
        self,
        src: SourceIds | None = None,
        tgt: TargetIds | None = None,
        *,
        src_padding: SourcePadding | None = None,
        tgt_padding: TargetPadding | None = None,
        src_types: SourceIds | None = None,
        tgt_positions: TargetIds | None = None,
        record: Record = no_record,
    ) -> Logits | Memory:
        """Logits for the token after each of `tgt`; without a decoder, the encoder's states.

        `src_padding` and `tgt_padding` (True means padding) take the place of the config's pad ids.
        `record` is for `trace` alone.
        """
        source = {"src_padding": src_padding, "src_types": src_types}
        target = {"tgt_padding": tgt_padding, "tgt_positions": tgt_positions}
        check_call(self.config, src, tgt, **source, **target)
        memory = src_mask = None
        if src is not None:
            memory = self.encode(src, **source, record=record)
            src_mask = padding_mask(src, self.config.src_pad_id, src_padding)
            if tgt is None:
                return memory
        assert tgt is not None
        return self.decode(tgt, memory, src_mask, **target, record=record)

    def encode(
        self,
        src: SourceIds,
        *,
        src_padding: SourcePadding | None = None,
        src_types: SourceIds | None = None,
        record: Record = no_record,
    ) -> Memory:
        """The encoder's states."""
        check_x64(self.encoder.embedding.tokens.embedding.dtype)
        check_source(self.config, peek, src, src_padding, src_types)
        src_mask = padding_mask(src, self.config.src_pad_id, src_padding)
        return self.encoder(src, src_mask, None, src_types, record)

    def decode(
        self,
        tgt: TargetIds,
        memory: Memory | None = None,
        src_mask: SourceMask | None = None,
        *,
        tgt_padding: TargetPadding | None = None,
        tgt_positions: TargetIds | None = None,
        record: Record = no_record,
    ) -> Logits:
        """Logits, given the encoder's states and the source's padding mask."""
        check_x64(self.decoder.embedding.tokens.embedding.dtype)
        check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        check_memory(self.config, tgt, memory, src_mask)
        tgt_mask = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        tgt_mask = tgt_mask | create_future_mask(tgt.shape[1])
        return self.output(self.decoder(tgt, tgt_mask, memory, src_mask, tgt_positions, record))

    def trace(
        self, src: SourceIds | None = None, tgt: TargetIds | None = None, **keywords: Any
    ) -> dict[str, Float[Array, "..."]]:
        """Every intermediate value of a call, by name, in the order computed."""
        recorder = Recorder(named_modules(self))
        output = self(src, tgt, **keywords, record=recorder)
        return recorder.values | {"output": output}

    @classmethod
    def from_weights(cls, config: TransformerConfig, weights: Mapping[str, Weight]) -> Self:
        """A model that holds a copy of the weights and computes in their dtype, dropout off."""
        model = nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))
        params.load(model, config, weights)
        model.eval()
        return model

    def to_weights(self) -> Weights:
        """A copy of the weights, in the form that every implementation loads."""
        return params.export(self, self.config)


def count_parameters(config: TransformerConfig) -> ParameterCount:
    """Count this implementation's parameters without allocating them."""
    return params.count(nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0))))


def padding_mask(
    ids: Integer[Array, "batch len"], pad_id: int | None, padding: Bool[Array, "batch len"] | None
) -> Bool[Array, "batch 1 1 len"]:
    """The mask for a call: from `padding` if that was given, else from the pad id."""
    if padding is None:
        return create_padding_mask(ids, pad_id)
    return padding[:, None, None, :]


def peek(ids: Shaped[Array, "..."]) -> Shaped[np.ndarray, "..."] | None:
    """The values for the input checks, unless they are not known yet."""
    return None if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
