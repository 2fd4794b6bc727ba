"""When two configs describe the same model, and how its weights go from the one to the other."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from triptych.models.checkpoints.tying import HEAD, SOURCE, TARGET, tied_to
from triptych_specs.config import FAST_TURNS, TransformerConfig
from triptych_specs.shapes import weight_shapes

if TYPE_CHECKING:
    from triptych_specs.weights import Weight

Fields = dict[str, Any]  # of our config, not yet checked

# transformers takes padding as a mask, and ties no tables whose stored copies differ.
_NO_PART_OF_THE_FUNCTION = ("dropout", "src_pad_id", "tgt_pad_id", "tie_embeddings")
_BIASES = (
    *("attention_bias", "attention_output_bias", "feed_forward_bias", "output_bias"),
    *("norm_bias", "router_bias", "selection_bias"),
)
_DELTA_SIZES = ("delta_heads", "delta_key_heads", "delta_key_size", "delta_value_size")
_OTHER_POSITIONS = {
    "sinusoidal": ("sinusoidal_halves", "learned"),
    "sinusoidal_halves": ("learned",),
    "none": ("learned",),
    "rotary": ("rotary_halves",),
}
_READS_THE_STATES = r"(^output|\.(query|key|value|hidden|gate|router))\.weight$"
_ENDS_IN_THE_STATES = r"\.embedding\.|\.output\.|(?<!query_)(?<!key_)norm\."


def differences(
    ours: TransformerConfig, theirs: TransformerConfig
) -> dict[str, tuple[object, object]]:
    """The fields that make the two compute different things, each with both values."""
    first, second = _in_effect(ours), _in_effect(theirs)
    return {
        key: (first[key], second[key])
        for key in first
        if key in second and not _is_same(first[key], second[key])
    }


def nearest(ours: TransformerConfig, theirs: TransformerConfig) -> TransformerConfig:
    """Our config, with each of their choices that other weights can make up for."""
    changes: Fields = {}
    own, other = spelled_out(ours), spelled_out(theirs)
    if any(other[key] > own[key] for key in _BIASES):  # filled with zeros
        changes |= {key: own[key] or other[key] for key in _BIASES}
    if ours.num_experts and not ours.d_shared_expert:  # one that is all zeros
        changes |= {key: other[key] for key in ("d_shared_expert", "shared_expert_gate")}
    if not (ours.qk_norm or ours.d_latent or "d" in ours.mixer_pattern):  # the queries take it
        changes["attention_scale"] = theirs.attention_scale
    if not ours.type_vocab_size:
        changes["type_vocab_size"] = theirs.type_vocab_size
    if theirs.positions in (ours.positions, *_OTHER_POSITIONS.get(ours.positions, ())):
        changes |= {"positions": theirs.positions, "position_offset": theirs.position_offset}
    scales = ours.scale_embeddings != theirs.scale_embeddings
    shares = ours.shares_token_table and theirs.shares_token_table
    ties = ours.ties_output and theirs.ties_output and not scales
    ties &= shares == theirs.shares_token_table  # or their head would read the encoder's table
    if scales or (shares, ties) != (ours.shares_token_table, ours.ties_output):
        changes["tie_embeddings"] = (("none", "decoder"), ("inputs", "all"))[shares][ties]
    return ours.replace(**changes, scale_embeddings=theirs.scale_embeddings)


def converted(
    weights: "Iterable[tuple[str, Weight]]", ours: TransformerConfig, theirs: TransformerConfig
) -> "Iterator[tuple[str, Weight]]":
    """The weights that make a config from `nearest` compute what ours does."""
    import numpy as np

    to_come, offset = weight_shapes(theirs), theirs.position_offset
    scale = math.sqrt(ours.d_model) ** (ours.scale_embeddings - theirs.scale_embeddings)
    own, other = (spelled_out(config)["attention_scale"] for config in (ours, theirs))
    for name, weight in weights:
        weight = _reordered(name, weight, ours, theirs)
        if "attention.query." in name and not _is_same(own, other):
            weight = weight * (own / other)
        if name.endswith("positions.weight") and ours.position_offset != offset:
            weight = np.pad(weight[ours.position_offset :], ((offset, 0), (0, 0)))
        for use in (name, *tied_to(name, ours, ours.tie_embeddings)):
            if to_come.pop(use, None) is None:
                continue
            if use in (SOURCE, TARGET) and scale != 1:
                yield use, weight * scale
            elif use == HEAD and name != HEAD:  # a copy of the table that it was tied to
                yield use, weight.T
            else:
                yield use, weight
    for name, shape in to_come.items():
        added = np.zeros(shape, weight.dtype)
        if name.endswith("positions.weight") and ours.positions != "none":
            added[offset:] = sinusoids(ours.max_len, ours.d_model, ours.positions)
        yield name, added


def sinusoids(length: int, width: int, positions: str = "sinusoidal_halves") -> "Weight":
    """The table that a checkpoint holds for sinusoidal positions."""
    import numpy as np

    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    axis = -2 if positions == "sinusoidal_halves" else -1
    return np.stack([np.sin(angles), np.cos(angles)], axis).reshape(length, width)


def spelled_out(config: TransformerConfig) -> Fields:
    """The fields, with what None or a repeating pattern stands for."""
    depth = max(config.num_encoder_layers, config.num_decoder_layers)
    letters = {key: "".join(islice(cycle(x), depth)) for key, x in config.patterns.items()}
    windows = letters["window_pattern"] if config.window else "f" * depth
    experts = letters["expert_pattern"] if config.num_experts else "d" * depth
    d_query = config.d_head + (config.d_shared_key if config.d_latent else 0)
    yarn = max(config.rotary_factor, 1) if config.rotary_scaling == "yarn" else 1
    is_grouped = config.groups_per_token < config.expert_groups
    return (
        dict(config)
        | letters
        | {
            **dict(zip(_DELTA_SIZES, config.delta_sizes, strict=True)),
            **({} if is_grouped else {"expert_groups": 1, "groups_per_token": 1}),
            "value_head_size": config.value_head_size or config.d_head,
            "latent_norm_eps": config.latent_norm_eps or config.layer_norm_eps,
            "rotary_magnitude": config.rotary_magnitude or 1 + 0.1 * math.log(yarn),
            "task_head": config.task_head if config.has_decoder or config.num_labels else "none",
            "num_kv_heads": config.kv_heads,
            "head_size": config.d_head,
            "attention_output_bias": config.biases_attention_output,
            "attention_scale": config.attention_scale or d_query**-0.5,
            "norm_bias": config.norm_bias and config.norm == "layer",
            "rotary_original_len": config.rotary_original_len or config.max_len,
            "rotary_fast_turns": config.rotary_fast_turns or FAST_TURNS.get(config.rotary_scaling),
            "window": config.window if "w" in windows else None,
            "window_pattern": windows,
            "num_experts": config.num_experts if "e" in experts else 0,
            "expert_pattern": experts,
            "d_expert": config.d_expert or config.d_ff,
        }
    )


def mixer_of(name: str, config: TransformerConfig) -> str:
    """The letter in `mixer_pattern` of the layer that a weight belongs to."""
    layer, pattern = re.search(r"layers\.(\d+)", name), config.mixer_pattern
    return pattern[int(layer[1]) % len(pattern)] if layer else ""


def _in_effect(config: TransformerConfig) -> Fields:
    """The fields that describe a part that this model has."""
    fields = spelled_out(config)
    scaling = config.rotary_scaling if config.d_rotary else "none"
    if (config.window_rotary_base, scaling) == (config.rotary_base, "none"):
        fields["window_rotary_base"] = None
    parts = {
        "src_vocab_size|type_vocab_size": config.has_encoder,
        "tgt_vocab_size": config.has_decoder,
        "logit_.*": config.predicts_tokens,
        "output_bias": config.predicts_tokens or config.num_labels,
        "labels": config.task_head in ("sequence", "tokens"),
        "pooler": config.task_head == "sequence",
        "max_len|position_offset": config.positions == "learned",
        "norm_bias": config.norm == "layer",
        "relative_.*": config.positions == "relative",
        ".*rotary_.*": config.d_rotary,
        "rotary_factor": scaling not in ("none", "long"),
        "rotary_original_len": scaling not in ("none", "linear"),
        "rotary_(slow|fast)_turns": scaling in FAST_TURNS,
        "rotary_(short|long)_factors": scaling == "long",
        "rotary_truncate": scaling == "yarn",
        "window_.*": fields["window"],
        "d_ff": "d" in fields["expert_pattern"],
        "(?!num_).*expert.*|router_.*|selection_bias|groups_per_token": fields["num_experts"],
        "d_query_latent|d_shared_key|value_head_size|latent_norm_eps": config.d_latent,
        "delta_.*": "d" in fields["mixer_pattern"],
        "gate_sharpness": config.gate_limit,
        "activation": not config.gate_limit or "d" in fields["mixer_pattern"],
    }
    absent = [*_NO_PART_OF_THE_FUNCTION, *(keys for keys, has in parts.items() if not has)]
    return {key: value for key, value in fields.items() if not re.fullmatch("|".join(absent), key)}


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-12)  # a scale may be stored as its square
    return bool(first == second)


def _reordered(
    name: str, weight: "Weight", ours: TransformerConfig, theirs: TransformerConfig
) -> "Weight":
    """Positions pair either neighbouring dimensions or the two halves, which is only an order."""
    if theirs.positions != f"{ours.positions}_halves":
        return weight
    if ours.d_rotary:
        order = [*_evens_then_odds(ours.d_rotary), *range(ours.d_rotary, ours.d_head)]
        if re.search(r"self_attention\.(query|key)", name) and mixer_of(name, ours) == "a":
            heads = weight.reshape(*weight.shape[:-1], -1, ours.d_head)
            return heads[..., order].reshape(weight.shape)
    elif re.search(_READS_THE_STATES, name):
        return weight[_evens_then_odds(ours.d_model)]
    elif re.search(_ENDS_IN_THE_STATES, name):
        return weight[..., _evens_then_odds(ours.d_model)]
    return weight


def _evens_then_odds(width: int) -> list[int]:
    return [*range(0, width, 2), *range(1, width, 2)]
