"""The one description of a Transformer that all three implementations are built from."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from triptych_specs.conflicts import conflicts
from triptych_specs.validated import Validated

Stack = Literal["encoder", "decoder"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Positions = Literal[
    "sinusoidal", "sinusoidal_halves", "learned", "rotary", "rotary_halves", "relative", "none"
]
RotaryScaling = Literal["none", "linear", "llama3", "yarn", "long"]
Factors = Annotated[tuple[PositiveFloat, ...], Field(strict=False)]  # a file holds a list

FAST_TURNS = {"llama3": 4.0, "yarn": 32.0}  # each method's published default
_UNSCALED = {"rotary_scaling": "none", "rotary_factor": 1.0, "rotary_magnitude": None}


class _PapersFields(Validated):
    """The paper's model, and its close kin: BART, BERT and GPT-2."""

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


class TransformerConfig(_PapersFields):
    """Sizes and design choices. The defaults are the paper's base model.

    A field that describes a part the model does not have is ignored. See docs/config.md.
    """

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
    rotary_short_factors: Factors | None = None
    rotary_long_factors: Factors | None = None
    rotary_pattern: Annotated[str, Field(pattern="^[rn]+$", max_length=256)] = "r"
    relative_buckets: Annotated[int, Field(ge=4)] = 32
    relative_max_distance: PositiveInt = 128

    num_kv_heads: PositiveInt | None = None
    head_size: PositiveInt | None = None
    attention_output_bias: bool | None = None
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    attention_gate: bool = False
    attention_sinks: bool = False
    attention_scale: PositiveFloat | None = None
    attention_cap: PositiveFloat | None = None
    window: PositiveInt | None = None
    window_pattern: Annotated[str, Field(pattern="^[wf]+$", max_length=256)] = "w"
    window_rotary_base: Annotated[float, Field(gt=1)] | None = None

    d_latent: PositiveInt | None = None
    d_query_latent: PositiveInt | None = None
    d_shared_key: PositiveInt = 64
    value_head_size: PositiveInt | None = None
    latent_norm_eps: PositiveFloat | None = None

    mixer_pattern: Annotated[str, Field(pattern="^[ad]+$", max_length=256)] = "a"
    delta_heads: PositiveInt | None = None
    delta_key_heads: PositiveInt | None = None
    delta_key_size: PositiveInt | None = None
    delta_value_size: PositiveInt | None = None
    delta_taps: PositiveInt = 4

    gated_feed_forward: bool = False
    gate_limit: PositiveFloat | None = None
    gate_sharpness: PositiveFloat = 1.702

    sandwich_norm: bool = False
    norm_after_sublayer: bool = False
    parallel_sublayers: bool = False
    embedding_scale: PositiveFloat = 1.0
    residual_scale: PositiveFloat = 1.0
    logit_scale: PositiveFloat = 1.0
    logit_cap: PositiveFloat | None = None

    num_experts: Annotated[int, Field(ge=0, le=65536)] = 0
    experts_per_token: PositiveInt = 2
    renormalize_experts: bool = True
    d_expert: PositiveInt | None = None
    expert_pattern: Annotated[str, Field(pattern="^[ed]+$", max_length=256)] = "e"
    router_scores: Literal["softmax", "sigmoid"] = "softmax"
    router_bias: bool = False
    selection_bias: bool = False
    expert_groups: PositiveInt = 1
    groups_per_token: PositiveInt = 1
    expert_scale: PositiveFloat = 1.0
    d_shared_expert: PositiveInt | None = None
    shared_expert_gate: bool = False

    task_head: Literal["none", "states", "sequence", "tokens", "spans"] = "none"
    labels: Annotated[tuple[str, ...], Field(strict=False)] = ()
    pooler: Literal["none", "tanh", "relu"] = "none"

    @property
    def is_modern(self) -> bool:
        """Whether anything is set that the paper's own layers do not know of."""
        fields = type(self).model_fields
        newer = fields.keys() - _PapersFields.model_fields.keys()
        is_set = any(getattr(self, name) != fields[name].default for name in newer)
        return is_set or self.positions.startswith(("rotary", "relative"))

    @property
    def patterns(self) -> dict[str, str]:
        """The fields that vary between layers. Each has a letter for each layer, and repeats."""
        return {name: value for name, value in self if name.endswith("_pattern")}

    def of_layer(self, index: int) -> Self:
        """The config of a model whose layers are all like this one of ours."""
        letter = {name: pattern[index % len(pattern)] for name, pattern in self.patterns.items()}
        changes = {name: type(self).model_fields[name].default for name in letter}
        changes["mixer_pattern"] = letter["mixer_pattern"]
        if letter["window_pattern"] == "f":
            changes["window"] = None
        elif self.window and self.window_rotary_base:
            changes |= {"rotary_base": self.window_rotary_base, **_UNSCALED}
        if letter["rotary_pattern"] == "n" and self.d_rotary:
            changes["positions"] = "none"
        if letter["expert_pattern"] == "d":
            changes["num_experts"] = 0
        return self.model_copy(update=changes)

    @property
    def d_head(self) -> int:
        return self.head_size or self.d_model // self.num_heads

    @property
    def d_rotary(self) -> int:
        """How many of a head's dimensions rotary positions turn; 0 without them."""
        if not self.positions.startswith("rotary"):
            return 0
        return self.d_shared_key if self.d_latent else int(self.d_head * self.rotary_fraction)

    @property
    def original_len(self) -> int:
        return self.rotary_original_len or self.max_len

    @property
    def fast_turns(self) -> float:
        return self.rotary_fast_turns or FAST_TURNS.get(self.rotary_scaling, math.inf)

    @property
    def rotates_by_length(self) -> bool:
        """Whether every token's rotation depends on how long the whole input is."""
        return self.rotary_scaling == "long" and self.d_rotary > 0

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def biases_attention_output(self) -> bool:
        own = self.attention_output_bias
        return self.attention_bias if own is None else own

    @property
    def delta_sizes(self) -> tuple[int, int, int, int]:
        """The delta rule's value heads and key heads, and the width of a key and of a value."""
        heads, d_key = self.delta_heads or self.num_heads, self.delta_key_size or self.d_head
        return heads, self.delta_key_heads or heads, d_key, self.delta_value_size or self.d_head

    @property
    def normalizes_sums(self) -> bool:
        """Whether the norms stand where the paper has them: after each residual sum."""
        return not (self.norm_first or self.norm_after_sublayer)

    @property
    def has_encoder(self) -> bool:
        return self.num_encoder_layers > 0

    @property
    def has_decoder(self) -> bool:
        return self.num_decoder_layers > 0

    @property
    def predicts_tokens(self) -> bool:
        """Whether it ends in an output layer, which gives logits for the next token."""
        return self.has_decoder and self.task_head == "none"

    @property
    def num_labels(self) -> int:
        """How many logits a task head gives. A span has a start and an end."""
        return {"none": 0, "states": 0, "spans": 2}.get(self.task_head, len(self.labels))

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
        for problem in conflicts(self):
            raise ValueError(problem)
        return self
