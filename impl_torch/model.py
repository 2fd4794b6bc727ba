"""The two stacks and the whole Transformer (figure 1)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxtyping import Bool, Float, Integer
from torch import Tensor, nn

from impl_torch import params
from impl_torch.cache import NO_CACHE, LayerCache
from impl_torch.embeddings import Embedding, Ids, TiedOutput, count_positions
from impl_torch.layers import States
from impl_torch.masks import Mask, hide_future, padding_mask
from impl_torch.modern.caps import adjust_logits
from impl_torch.modern.heads import TaskHead
from impl_torch.modern.layer import make_layers
from impl_torch.modern.norms import make_norm
from impl_torch.primitives import initialize, peek, unallocated
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount
from triptych_specs.inputs import check_call, check_memory, check_source, check_target
from triptych_specs.tracing import trace_call
from triptych_specs.weights import Weight, Weights


class Encoder(nn.Module):
    """The left half of figure 1: source tokens to the states that the decoder attends to."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.embedding = Embedding(config, "encoder", make_norm)
        self.layers = nn.ModuleList(make_layers(config, "encoder"))
        self.norm = make_norm(config) if config.final_norm else None

    def forward(
        self,
        src: Integer[Tensor, "batch len"],
        mask: Mask,
        positions: Integer[Tensor, "#batch len"],
        types: Integer[Tensor, "batch len"] | None = None,
    ) -> States:
        x = self.embedding(src, positions, types)
        for layer in self.layers:
            x = layer(x, mask, positions)
        return x if self.norm is None else self.norm(x)


class Decoder(nn.Module):
    """The right half of figure 1, up to the output layer."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.embedding = Embedding(config, "decoder", make_norm)
        self.layers = nn.ModuleList(make_layers(config, "decoder"))
        self.norm = make_norm(config) if config.final_norm else None

    def forward(
        self,
        tgt: Integer[Tensor, "batch len"],
        mask: Mask,
        positions: Integer[Tensor, "#batch len"],
        memory: Float[Tensor, "batch src_len d_model"] | None,
        src_mask: Bool[Tensor, "batch 1 #len src_len"] | None,
        cache: Sequence[LayerCache] = (),
    ) -> States:
        x = self.embedding(tgt, positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, mask, positions, memory, src_mask, cache[index] if cache else NO_CACHE)
        return x if self.norm is None else self.norm(x)


class Transformer(nn.Module):
    """The model of "Attention Is All You Need", or either half of it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        if config.has_encoder:
            self.encoder = Encoder(config)
        if config.has_decoder:
            self.decoder = Decoder(config)
            if config.shares_token_table:
                self.decoder.embedding.tokens = self.encoder.embedding.tokens
        if config.predicts_tokens:
            vocab, bias = config.vocab_size("decoder"), config.output_bias
            self.output: Callable[[Tensor], Tensor] = (
                TiedOutput(self.decoder.embedding.tokens, bias)
                if config.ties_output
                else nn.Linear(config.d_model, vocab, bias)
            )
        self.head = TaskHead(config) if config.num_labels else None
        initialize(self)

    def forward(
        self,
        src: Integer[Tensor, "batch src_len"] | None = None,
        tgt: Integer[Tensor, "batch tgt_len"] | None = None,
        *,
        src_padding: Bool[Tensor, "batch src_len"] | None = None,
        tgt_padding: Bool[Tensor, "batch tgt_len"] | None = None,
        src_types: Integer[Tensor, "batch src_len"] | None = None,
        tgt_positions: Integer[Tensor, "batch tgt_len"] | None = None,
    ) -> Float[Tensor, "batch *len width"]:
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
        src: Integer[Tensor, "batch src_len"],
        *,
        src_padding: Bool[Tensor, "batch src_len"] | None = None,
        src_types: Integer[Tensor, "batch src_len"] | None = None,
    ) -> Float[Tensor, "batch src_len d_model"]:
        """The encoder's states, which the decoder calls its memory."""
        check_source(self.config, peek, src, src_padding, src_types)
        padding = padding_mask(src, self.config.src_pad_id, src_padding)
        return self.run_encoder(src, padding, count_positions(padding, self.config), src_types)

    def decode(
        self,
        tgt: Integer[Tensor, "batch tgt_len"],
        memory: Float[Tensor, "batch src_len d_model"] | None = None,
        src_mask: Bool[Tensor, "batch 1 1 src_len"] | None = None,
        *,
        tgt_padding: Bool[Tensor, "batch tgt_len"] | None = None,
        tgt_positions: Integer[Tensor, "batch tgt_len"] | None = None,
    ) -> Float[Tensor, "batch tgt_len vocab"]:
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
    ) -> Float[Tensor, "batch len vocab"]:
        return self.predict(self.decoder(tgt, hide_future(padding), positions, memory, src_mask))

    def predict(self, states: States) -> Float[Tensor, "batch len vocab"]:
        """The top of figure 1: from the decoder's states to logits, if it has an output layer."""
        if not self.config.predicts_tokens:
            return states
        return adjust_logits(self.output(states), self.config)

    def trace(self, src: Any = None, tgt: Any = None, **keywords: Any) -> dict[str, Tensor]:
        """Every intermediate value of a call, by name, in the order computed."""
        return trace_call(self, src, tgt, **keywords)

    @classmethod
    def from_weights(cls, config: TransformerConfig, weights: Mapping[str, Weight]) -> Self:
        """A model that holds a copy of the weights and computes in their dtype, dropout off."""
        with unallocated():
            model = cls(config)
        params.load(model, config, weights)
        return model.eval()

    def to_weights(self) -> Weights:
        """A copy of the weights, in the form that every implementation loads."""
        return params.export(self, self.config)


def count_parameters(config: TransformerConfig) -> ParameterCount:
    """Count this implementation's parameters without allocating them."""
    with unallocated():
        return params.count(Transformer(config))
