"""Configs for tests, in which no two sizes are equal, so that no mixed-up axis goes unnoticed."""

import contextlib
import random

import pytest

from tests.support import TINY
from triptych import InputError, TransformerConfig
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
    "rotary_scaling": ["linear", "llama3", "yarn", "long"],
    "rotary_pattern": ["rn", "nr"],
    "rotary_factor": [2.5, 4.0],
    "rotary_original_len": [40, 3],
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
    "num_experts": [3, 6],
    "experts_per_token": [1],
    "d_expert": [9],
    "expert_pattern": ["ed", "de"],
    "router_scores": ["sigmoid"],
    "expert_scale": [2.5],
    "d_shared_expert": [13],
    "gate_limit": [0.8],
    "gate_sharpness": [1.2],
    "embedding_scale": [3.0],
    "residual_scale": [0.4],
    "d_latent": [14],
    "d_query_latent": [15],
    "d_shared_key": [4, 8],
    "value_head_size": [5, 21],
    "latent_norm_eps": [0.01],
    "mixer_pattern": ["da", "ad"],
    "delta_heads": [6],
    "delta_key_heads": [2],
    "delta_key_size": [9],
    "delta_value_size": [8],
    "delta_taps": [1, 3],
    "task_head": 6 * ["none"] + ["states", "sequence", "sequence", "tokens", "spans"],
    "labels": 3 * [("a", "b", "c", "d")],
    "pooler": ["tanh", "relu"],
}
# Fields that mean something only beside another, by the start of their names.
_NEEDS = {
    "rotary_fa": lambda c: c["rotary_scaling"] != "none",
    "rotary_original_len": lambda c: c["rotary_scaling"] in ("llama3", "yarn", "long"),
    "rotary_slow_turns": lambda c: c["rotary_scaling"] in ("llama3", "yarn"),
    "rotary_fast_turns": lambda c: c["rotary_scaling"] in ("llama3", "yarn"),
    "rotary_truncate": lambda c: c["rotary_scaling"] == "yarn",
    "rotary_": lambda c: c["positions"].startswith("rotary"),
    "window_rotary_base": lambda c: c["positions"].startswith("rotary"),
    "window_": lambda c: c["window"],
    "relative_": lambda c: c["positions"] == "relative",
    "position_offset": lambda c: c["positions"] == "learned",
    "norm_bias": lambda c: c["norm"] == "layer",
    (
        "expert",
        "d_expert",
        "d_shared_expert",
        "renormalize",
        "router",
        "selection",
        "shared_",
    ): lambda c: c["num_experts"],
    ("d_query_latent", "d_shared_key", "value_head_size", "latent_"): lambda c: c["d_latent"],
    "delta_": lambda c: "d" in c["mixer_pattern"],
    "gate_sharpness": lambda c: c["gate_limit"] and c["gated_feed_forward"],
    "labels": lambda c: c["task_head"] in ("sequence", "tokens"),
    "pooler": lambda c: c["task_head"] == "sequence",
    "type_vocab_size": lambda c: c["num_encoder_layers"],
    "src_pad_id": lambda c: c["num_encoder_layers"],
}


def _generate(seed):
    """A config, and (batch size, source length, target length)."""
    generator = random.Random(seed)
    pick, fields = generator.choice, TransformerConfig.model_fields
    batch, src_len, tgt_len = pick([(2, 7, 5), (3, 5, 7)])
    encoders, decoders = pick([(1, 2), (2, 1), (2, 0), (0, 2), (0, 2), (0, 2)])
    drawn = {name: pick([False, True]) for name in fields if fields[name].annotation is bool}
    drawn |= {name: pick([fields[name].default, *values]) for name, values in _CHOICES.items()}
    drawn |= {"num_encoder_layers": encoders, "num_decoder_layers": decoders}
    if drawn["positions"] == "learned":
        drawn["max_len"] = 13
    config = TransformerConfig(
        src_vocab_size=17,
        tgt_vocab_size=17 if drawn["tie_embeddings"] in ("inputs", "all") else 19,
        d_model=24,
        num_heads=4,
        d_ff=11,
        num_encoder_layers=encoders,
        num_decoder_layers=decoders,
        head_size=pick([None, 10]),
    )
    changes = [{name: value} for name, value in drawn.items()] + [{"num_kv_heads": pick([2, 1])}]
    changes = changes[: len(changes) - (pick(range(3)) == 0)]
    if drawn["num_experts"] == 6:
        changes.append({"expert_groups": 3, "groups_per_token": pick([1, 2])})
    generator.shuffle(changes)
    # Twice, because one field may need another. What the config refuses is left out.
    for change in 2 * changes:
        if all(
            applies(dict(config))
            for start, applies in _NEEDS.items()
            if next(iter(change)).startswith(start)
        ):
            with contextlib.suppress(InputError):
                config = config.replace(**change, **_with_it(config, change, drawn))
    return config, (batch, src_len, tgt_len)


def _with_it(config, change, drawn):
    """The fields that cannot be set one at a time."""
    if change == {"rotary_scaling": "long"}:
        pairs = range(config.d_rotary // 2)
        short, long = [1 + n / 4 for n in pairs], [2.0 + n for n in pairs]
        return {"rotary_short_factors": short, "rotary_long_factors": long}
    return {"labels": drawn["labels"]} if change.get("task_head") in ("sequence", "tokens") else {}


def _covering(cases, covered=()):
    """Few of the cases, which with those already `covered` use every option."""
    chosen, missing = [], {option for config, _ in cases for option in options_of(config)}
    missing -= {option for config, _ in covered for option in options_of(config)}
    while missing:
        chosen.append(max(cases, key=lambda case: len(missing.intersection(options_of(case[0])))))
        missing -= set(options_of(chosen[-1][0]))
    return chosen


_POOL = [_generate(seed) for seed in range(150)]
# Flax compiles each config anew, so it runs these few. The first ones can generate and be trained.
COVERING = _covering([case for case in _POOL if case[0].predicts_tokens])
COVERING += _covering(_POOL, COVERING)
GENERATED = COVERING + _POOL[:24]


def for_each_implementation(cases=GENERATED, impls=("torch", "flax", "numpy")):
    """Parametrises a test by `impl`, `config` and `sizes`. Most of Flax's cases are slow."""
    parameters = []
    for impl in impls:
        for number, case in enumerate(cases[: len(COVERING)] if impl == "flax" else cases):
            marks = [pytest.mark.slow] if impl == "flax" and number >= 2 else []
            parameters.append(pytest.param(impl, *case, id=f"{impl}-{number}", marks=marks))
    return pytest.mark.parametrize(("impl", "config", "sizes"), parameters)
