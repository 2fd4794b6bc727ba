"""How a tool says which options it understands, so that it never takes a new one for an old one.

An option is a config field that is away from its default. Where a field chooses between named
parts, each choice is an option of its own, such as "positions=rotary". The sets below are closed:
a new option goes into none of them, and each tool adds it to its own set once it supports it.
"""

from collections.abc import Set
from typing import Literal, get_origin

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few


def _options(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The paper's model and its close kin: BART, BERT, GPT-2 and Marian.
CLASSIC = _options("""
    src_vocab_size tgt_vocab_size d_model num_heads d_ff num_encoder_layers num_decoder_layers
    max_len dropout src_pad_id tgt_pad_id activation=gelu activation=gelu_tanh activation=silu
    norm_first final_norm embedding_norm layer_norm_eps positions=sinusoidal_halves
    positions=learned position_offset type_vocab_size scale_embeddings attention_bias
    feed_forward_bias output_bias tie_embeddings=decoder tie_embeddings=all
""")
MODERN = _options("""
    tie_embeddings=inputs norm=rms norm_bias positions=none positions_skip_padding
    positions=rotary positions=rotary_halves rotary_base rotary_fraction rotary_scaling=linear
    rotary_scaling=llama3 rotary_scaling=yarn rotary_factor rotary_original_len rotary_slow_turns
    rotary_fast_turns rotary_truncate rotary_magnitude positions=relative relative_buckets
    relative_max_distance num_kv_heads head_size attention_output_bias qk_norm attention_scale
    attention_cap window window_pattern window_rotary_base logit_scale logit_cap
    gated_feed_forward sandwich_norm parallel_sublayers num_experts experts_per_token
    renormalize_experts d_expert expert_pattern
""")


def options_of(config: TransformerConfig) -> list[str]:
    """The options that a config uses, in the order of its fields."""
    return [
        f"{name}={value}" if get_origin(field.annotation) is Literal else name
        for name, field in type(config).model_fields.items()
        if (value := getattr(config, name)) != field.default
    ]


def require_options(config: TransformerConfig, supported: Set[str], tool: str) -> None:
    """Refuse, by name, the options that `tool` has not declared."""
    if unknown := [option for option in options_of(config) if option not in supported]:
        raise InputError(f"{tool} does not support {first_few(unknown)}")
