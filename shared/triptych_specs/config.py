"""The one description of a Transformer that all three implementations are built from."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from triptych_specs.validated import Validated

Stack = Literal["encoder", "decoder"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Positions = Literal[
    "sinusoidal", "sinusoidal_halves", "learned", "rotary", "rotary_halves", "relative", "none"
]
RotaryScaling = Literal["none", "linear", "llama3", "yarn"]

FAST_TURNS = {"llama3": 4.0, "yarn": 32.0}  # each method's published default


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
    positions: Positions = "sinusoidal"
    position_offset: NonNegativeInt = 0
    type_vocab_size: NonNegativeInt = 0
    scale_embeddings: bool = True
    attention_bias: bool = True
    feed_forward_bias: bool = True
    output_bias: bool = True
    tie_embeddings: Literal["none", "decoder", "inputs", "all"] = "none"

    # What has changed since 2017, in the order of modern.py.
    norm: Literal["layer", "rms"] = "layer"
    norm_bias: bool = True

    positions_skip_padding: bool = False
    rotary_base: Annotated[float, Field(gt=1)] = 10000.0
    rotary_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    rotary_scaling: RotaryScaling = "none"
    rotary_factor: PositiveFloat = 1.0
    rotary_original_len: PositiveInt | None = None
    rotary_slow_turns: PositiveFloat = 1.0
    rotary_fast_turns: PositiveFloat | None = None
    rotary_truncate: bool = True
    rotary_magnitude: PositiveFloat | None = None
    relative_buckets: Annotated[int, Field(ge=4)] = 32
    relative_max_distance: PositiveInt = 128

    num_kv_heads: PositiveInt | None = None
    head_size: PositiveInt | None = None
    attention_output_bias: bool | None = None
    qk_norm: bool = False
    attention_scale: PositiveFloat | None = None
    attention_cap: PositiveFloat | None = None
    window: PositiveInt | None = None
    window_pattern: Annotated[str, Field(pattern="^[wf]+$", max_length=256)] = "w"
    window_rotary_base: Annotated[float, Field(gt=1)] | None = None
    logit_scale: PositiveFloat = 1.0
    logit_cap: PositiveFloat | None = None

    gated_feed_forward: bool = False
    sandwich_norm: bool = False
    parallel_sublayers: bool = False

    num_experts: Annotated[int, Field(ge=0, le=65536)] = 0
    experts_per_token: PositiveInt = 2
    renormalize_experts: bool = True
    d_expert: PositiveInt | None = None
    expert_pattern: Annotated[str, Field(pattern="^[ed]+$", max_length=256)] = "e"

    @property
    def d_head(self) -> int:
        return self.head_size or self.d_model // self.num_heads

    @property
    def d_rotary(self) -> int:
        """How many of a head's dimensions rotary positions turn; 0 without them."""
        return int(self.d_head * self.rotary_fraction) if self.positions.startswith("rotary") else 0

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def biases_attention_output(self) -> bool:
        own = self.attention_output_bias
        return self.attention_bias if own is None else own

    @property
    def has_modern_attention(self) -> bool:
        """Whether attention differs at all from the paper's."""
        return (
            self.adjusts_scores
            or self.d_rotary > 0
            or self.kv_heads != self.num_heads
            or self.num_heads * self.d_head != self.d_model
            or self.biases_attention_output != self.attention_bias
            or self.qk_norm
            or self.attention_scale is not None
        )

    @property
    def adjusts_scores(self) -> bool:
        """Whether more than a scale and the mask may stand between Q K^T and the softmax."""
        return self.positions == "relative" or bool(self.attention_cap or self.window)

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
        return self.tie_embeddings in ("inputs", "all") and self.has_encoder and self.has_decoder

    @property
    def ties_output(self) -> bool:
        """Whether the output layer's matrix is the decoder's token table."""
        return self.tie_embeddings in ("decoder", "all")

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
        if self.head_size is None and self.d_model % self.num_heads:
            raise ValueError(f"num_heads {self.num_heads} does not divide d_model {self.d_model}")
        if self.d_model % 2 and self.positions.startswith("sinusoidal"):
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
                f"tie_embeddings {self.tie_embeddings!r} needs equal vocabularies, but "
                f"src_vocab_size is {self.src_vocab_size} and tgt_vocab_size is "
                f"{self.tgt_vocab_size}"
            )
        return self

    @model_validator(mode="after")
    def _check_modern_parts(self) -> Self:
        if self.num_heads % self.kv_heads:
            raise ValueError(
                f"num_kv_heads {self.kv_heads} does not divide num_heads {self.num_heads}"
            )
        if self.positions.startswith("rotary") and (self.d_rotary % 2 or not self.d_rotary):
            raise ValueError(
                f"rotary positions turn pairs of dimensions, but a head of {self.d_head} with "
                f"rotary_fraction {self.rotary_fraction} has {self.d_rotary} to turn"
            )
        fast_turns = self.rotary_fast_turns or FAST_TURNS.get(self.rotary_scaling)
        if self.d_rotary and fast_turns is not None and fast_turns <= self.rotary_slow_turns:
            raise ValueError(
                f"rotary_fast_turns {fast_turns} must exceed rotary_slow_turns "
                f"{self.rotary_slow_turns}"
            )
        if self.positions == "relative" and self.relative_max_distance <= self.relative_buckets / 2:
            raise ValueError(
                f"relative_max_distance {self.relative_max_distance} must exceed half of "
                f"relative_buckets {self.relative_buckets}"
            )
        for option in ("sandwich_norm", "parallel_sublayers"):
            if getattr(self, option) and not self.norm_first:
                raise ValueError(f"{option} has a norm before each sublayer: set norm_first too")
        if 0 < self.num_experts < self.experts_per_token:
            raise ValueError(
                f"experts_per_token {self.experts_per_token} exceeds num_experts {self.num_experts}"
            )
        return self
