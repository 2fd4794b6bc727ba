"""The one description of a Transformer that all three implementations are built from."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from triptych_specs.validated import Validated

Stack = Literal["encoder", "decoder"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


class TransformerConfig(Validated):
    """Sizes and design choices. The defaults are the paper's base model.

    A field that describes a part the model does not have is ignored. See docs/config.md.
    """

    src_vocab_size: PositiveInt | None = None
    tgt_vocab_size: PositiveInt | None = None
    d_model: PositiveInt = 512
    num_heads: PositiveInt = 8
    d_ff: PositiveInt = 2048
    num_encoder_layers: NonNegativeInt = 6
    num_decoder_layers: NonNegativeInt = 6
    max_len: PositiveInt = 1024
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    src_pad_id: NonNegativeInt | None = 0
    tgt_pad_id: NonNegativeInt | None = 0
    activation: Activation = "relu"
    norm_first: bool = False
    final_norm: bool = False
    embedding_norm: bool = False
    layer_norm_eps: PositiveFloat = 1e-5
    positions: Literal["sinusoidal", "sinusoidal_halves", "learned"] = "sinusoidal"
    position_offset: NonNegativeInt = 0
    type_vocab_size: NonNegativeInt = 0
    scale_embeddings: bool = True
    attention_bias: bool = True
    feed_forward_bias: bool = True
    output_bias: bool = True
    tie_embeddings: Literal["none", "decoder", "all"] = "none"

    @property
    def d_head(self) -> int:
        return self.d_model // self.num_heads

    @property
    def has_encoder(self) -> bool:
        return self.num_encoder_layers > 0

    @property
    def has_decoder(self) -> bool:
        return self.num_decoder_layers > 0

    @property
    def stacks(self) -> tuple[Stack, ...]:
        """The stacks that exist, in the order in which they run."""
        both: tuple[Stack, ...] = ("encoder", "decoder")
        return tuple(stack for stack in both if self.num_layers(stack))

    @property
    def shares_token_table(self) -> bool:
        """Whether the decoder reads the encoder's token table."""
        return self.tie_embeddings == "all" and self.has_encoder and self.has_decoder

    def num_layers(self, stack: Stack) -> int:
        return self.num_encoder_layers if stack == "encoder" else self.num_decoder_layers

    def vocab_size(self, stack: Stack) -> int:
        """The vocabulary of a stack; 0 if an absent stack has none."""
        return (self.src_vocab_size if stack == "encoder" else self.tgt_vocab_size) or 0

    def pad_id(self, stack: Stack) -> int | None:
        return self.src_pad_id if stack == "encoder" else self.tgt_pad_id

    @model_validator(mode="after")
    def _check_fields_together(self) -> Self:
        if not self.stacks:
            raise ValueError("num_encoder_layers and num_decoder_layers are both 0")
        if self.d_model % self.num_heads:
            raise ValueError(f"num_heads {self.num_heads} does not divide d_model {self.d_model}")
        if self.d_model % 2 and self.positions != "learned":
            raise ValueError(
                f"d_model {self.d_model} is odd, but {self.positions} positions pair each sine "
                "with a cosine"
            )
        for stack in self.stacks:
            side = "src" if stack == "encoder" else "tgt"
            size, pad_id = self.vocab_size(stack), self.pad_id(stack)
            if not size:
                raise ValueError(f"{side}_vocab_size is required, because the {stack} has layers")
            if pad_id is not None and pad_id >= size:
                raise ValueError(
                    f"{side}_pad_id {pad_id} is outside the vocabulary ({side}_vocab_size {size})"
                )
        if self.shares_token_table and self.src_vocab_size != self.tgt_vocab_size:
            raise ValueError(
                "tie_embeddings 'all' needs equal vocabularies, but src_vocab_size is "
                f"{self.src_vocab_size} and tgt_vocab_size is {self.tgt_vocab_size}"
            )
        return self
