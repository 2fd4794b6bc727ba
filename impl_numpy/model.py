"""The two stacks and the whole Transformer (figure 1)."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Integer, Shaped
from numpy import ndarray

from impl_numpy import params
from impl_numpy.embeddings import Embedding, Ids, TiedOutput
from impl_numpy.layers import CrossMask, DecoderLayer, EncoderLayer, Memory, SourceMask, States
from impl_numpy.masks import Mask, create_future_mask, create_padding_mask
from impl_numpy.primitives import LayerNorm, Linear, Module
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount
from triptych_specs.inputs import check_call, check_memory, check_source, check_target
from triptych_specs.tracing import Record, Recorder, no_record
from triptych_specs.weights import Weight, Weights

SourceIds = Integer[ndarray, "batch src_len"]
TargetIds = Integer[ndarray, "batch tgt_len"]
SourcePadding = Bool[ndarray, "batch src_len"]
TargetPadding = Bool[ndarray, "batch tgt_len"]
Logits = Float[ndarray, "batch tgt_len vocab"]


class Encoder(Module):
    """The left half of figure 1: source tokens to the states that the decoder attends to."""

    def __init__(self, config: TransformerConfig) -> None:
        d_model, depth = config.d_model, config.num_encoder_layers
        self.embedding = Embedding(config, "encoder")
        self.layers = [EncoderLayer(config) for _ in range(depth)]
        self.norm = LayerNorm(d_model, config.layer_norm_eps) if config.final_norm else None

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


class Decoder(Module):
    """The right half of figure 1, up to the output layer."""

    def __init__(self, config: TransformerConfig) -> None:
        d_model, depth = config.d_model, config.num_decoder_layers
        self.embedding = Embedding(config, "decoder")
        self.layers = [DecoderLayer(config) for _ in range(depth)]
        self.norm = LayerNorm(d_model, config.layer_norm_eps) if config.final_norm else None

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


class Transformer(Module):
    """The model of "Attention Is All You Need", or either half of it.

    It only runs forward, so it has no dropout and no initial weights: use `from_weights`.
    """

    def __init__(self, config: TransformerConfig) -> None:
        self.config = config
        if config.has_encoder:
            self.encoder = Encoder(config)
        if config.has_decoder:
            self.decoder = Decoder(config)
            if config.shares_token_table:
                self.decoder.embedding.tokens = self.encoder.embedding.tokens
            vocab, bias = config.vocab_size("decoder"), config.output_bias
            self.output = (
                Linear(config.d_model, vocab, bias)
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
        check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        check_memory(self.config, tgt, memory, src_mask)
        tgt_mask = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        tgt_mask = tgt_mask | create_future_mask(tgt.shape[1])
        return self.output(self.decoder(tgt, tgt_mask, memory, src_mask, tgt_positions, record))

    def trace(
        self, src: SourceIds | None = None, tgt: TargetIds | None = None, **keywords: Any
    ) -> dict[str, Float[ndarray, "..."]]:
        """Every intermediate value of a call, by name, in the order computed."""
        recorder = Recorder(self.named_modules())
        output = self(src, tgt, **keywords, record=recorder)
        return recorder.values | {"output": output}

    @classmethod
    def from_weights(cls, config: TransformerConfig, weights: Mapping[str, Weight]) -> Self:
        """A model that holds a copy of the weights and computes in their dtype."""
        model = cls(config)
        params.load(model, config, weights)
        return model

    def to_weights(self) -> Weights:
        """A copy of the weights, in the form that every implementation loads."""
        return params.export(self, self.config)


def count_parameters(config: TransformerConfig) -> ParameterCount:
    """Count this implementation's parameters without allocating them."""
    return params.count(Transformer(config))


def padding_mask(
    ids: Integer[ndarray, "batch len"],
    pad_id: int | None,
    padding: Bool[ndarray, "batch len"] | None,
) -> Bool[ndarray, "batch 1 1 len"]:
    """The mask for a call: from `padding` if that was given, else from the pad id."""
    if padding is None:
        return create_padding_mask(ids, pad_id)
    return padding[:, None, None, :]


def peek(ids: Shaped[ndarray, "..."]) -> Shaped[ndarray, "..."]:
    """The values for the input checks. NumPy always knows them."""
    return np.asarray(ids)
