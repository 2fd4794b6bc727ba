"""Configs for tests, in which no two sizes are equal, so that no mixed-up axis goes unnoticed."""

import random

import pytest

from tests.support import TINY
from triptych import TransformerConfig
from triptych_specs.options import options_of

# With TINY itself, these cover every choice of the paper and its close kin.
VARIANTS = {
    "paper": TINY,
    "bart-like": TINY.replace(
        tgt_vocab_size=37,
        tie_embeddings="all",
        positions="learned",
        position_offset=2,
        embedding_norm=True,
        scale_embeddings=False,
        activation="gelu",
        src_pad_id=1,
        tgt_pad_id=5,
        layer_norm_eps=1e-3,
    ),
    "encoder": TINY.replace(
        num_decoder_layers=0,
        type_vocab_size=3,
        positions="sinusoidal_halves",
        activation="silu",
        attention_bias=False,
    ),
    "decoder": TINY.replace(
        num_encoder_layers=0,
        tgt_pad_id=None,
        norm_first=True,
        final_norm=True,
        tie_embeddings="decoder",
        activation="gelu_tanh",
        feed_forward_bias=False,
        output_bias=False,
    ),
}


# The values that a generated config draws from, besides each field's default.
_CHOICES = {
    "max_len": [13, 131072],
    "dropout": [0.0, 0.25],
    "src_pad_id": [16, None],
    "tgt_pad_id": [3, None],
    "activation": ["gelu", "gelu_tanh", "silu"],
    "layer_norm_eps": [1e-12, 0.1],
    "positions": ["sinusoidal_halves", "learned", "relative", "none"]
    + 2 * ["rotary", "rotary_halves"],
    "position_offset": [2],
    "type_vocab_size": [1, 3],
    "tie_embeddings": ["decoder", "inputs", "all"],
    "norm": ["rms"],
    "rotary_base": [50.0],
    "rotary_fraction": [0.67],
    "rotary_scaling": ["linear", "llama3", "yarn"],
    "rotary_factor": [2.5, 4.0],
    "rotary_original_len": [40],
    "rotary_slow_turns": [0.25],
    "rotary_fast_turns": [3.0],
    "rotary_magnitude": [1.3],
    "relative_buckets": [6],
    "relative_max_distance": [17],
    "attention_output_bias": [False, True],
    "attention_scale": [0.7],
    "attention_cap": [1.5],
    "window": [2, 3],
    "window_pattern": ["wf", "fw"],
    "window_rotary_base": [7.0],
    "logit_scale": [0.6],
    "logit_cap": [2.0],
    "num_experts": [3],
    "experts_per_token": [1],
    "d_expert": [9],
    "expert_pattern": ["ed", "de"],
}
# Fields that mean something only beside another, by the start of their names.
_NEEDS = {
    "rotary_fa": lambda c: c["rotary_scaling"] != "none",
    "rotary_original_len": lambda c: c["rotary_scaling"] in ("llama3", "yarn"),
    "rotary_slow_turns": lambda c: c["rotary_scaling"] in ("llama3", "yarn"),
    "rotary_fast_turns": lambda c: c["rotary_scaling"] in ("llama3", "yarn"),
    "rotary_truncate": lambda c: c["rotary_scaling"] == "yarn",
    "rotary_": lambda c: c["positions"].startswith("rotary"),
    "window_rotary_base": lambda c: c["positions"].startswith("rotary"),
    "window_": lambda c: c["window"],
    "relative_": lambda c: c["positions"] == "relative",
    "position_offset": lambda c: c["positions"] == "learned",
    "norm_bias": lambda c: c["norm"] == "layer",
    "sandwich_norm": lambda c: c["norm_first"],
    "parallel_sublayers": lambda c: c["norm_first"],
    "expert": lambda c: c["num_experts"],
    "d_expert": lambda c: c["num_experts"],
    "renormalize_experts": lambda c: c["num_experts"],
    "type_vocab_size": lambda c: c["num_encoder_layers"],
    "src_pad_id": lambda c: c["num_encoder_layers"],
}


def _generate(seed):
    """A config, and (batch size, source length, target length)."""
    pick = random.Random(seed).choice
    batch, src_len, tgt_len = pick([(2, 7, 5), (3, 5, 7)])
    encoders, decoders = pick([(1, 2), (2, 1), (2, 0), (0, 2), (0, 2)])
    fields = TransformerConfig.model_fields
    drawn = {name: pick([False, True]) for name in fields if fields[name].annotation is bool}
    drawn |= {name: pick([fields[name].default, *values]) for name, values in _CHOICES.items()}
    drawn |= {"num_encoder_layers": encoders, "num_decoder_layers": decoders}
    if drawn["positions"] == "learned":
        drawn["max_len"] = 13
    used = {
        name: value
        for name, value in drawn.items()
        if all(applies(drawn) for start, applies in _NEEDS.items() if name.startswith(start))
    }
    config = TransformerConfig(
        src_vocab_size=17,
        tgt_vocab_size=17 if used["tie_embeddings"] in ("inputs", "all") else 19,
        d_model=24,
        num_heads=4,
        d_ff=11,
        num_kv_heads=pick([None, 2, 1]),
        head_size=pick([None, 10]),
        **used,
    )
    return config, (batch, src_len, tgt_len)


def _covering(cases):
    """Few of the cases, which between them still use every option."""
    chosen, missing = [], {option for config, _ in cases for option in options_of(config)}
    while missing:
        chosen.append(max(cases, key=lambda case: len(missing.intersection(options_of(case[0])))))
        missing -= set(options_of(chosen[-1][0]))
    return chosen


_POOL = [_generate(seed) for seed in range(300)]
# Flax compiles each config anew, so it runs these few. All have a decoder, for the cache's sake.
COVERING = _covering([case for case in _POOL if case[0].has_decoder])
GENERATED = COVERING + _POOL[:24]


def for_each_implementation(cases=GENERATED, impls=("torch", "flax", "numpy")):
    """Parametrises a test by `impl`, `config` and `sizes`. Most of Flax's cases are slow."""
    parameters = []
    for impl in impls:
        for number, case in enumerate(cases[: len(COVERING)] if impl == "flax" else cases):
            marks = [pytest.mark.slow] if impl == "flax" and number >= 2 else []
            parameters.append(pytest.param(impl, *case, id=f"{impl}-{number}", marks=marks))
    return pytest.mark.parametrize(("impl", "config", "sizes"), parameters)
