"""The combinations of a config's fields that describe no model, each with its reason."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triptych_specs.config import TransformerConfig

# A field that is set, and one that it would silently do nothing without.
_NEEDS = {
    "sandwich_norm": "norm_first",
    "parallel_sublayers": "norm_first",
    "qk_norm_across_heads": "qk_norm",
    "gate_limit": "gated_feed_forward",
}


def conflicts(config: "TransformerConfig") -> Iterator[str]:
    """Only the first is of use, since the later checks rely on the earlier ones."""
    for check in (_sizes, _positions, _mixers, _wiring, _experts):
        yield from check(config)


def _sizes(config: "TransformerConfig") -> Iterator[str]:
    if not config.stacks:
        yield "num_encoder_layers and num_decoder_layers are both 0"
    if config.head_size is None and config.d_model % config.num_heads:
        yield f"num_heads {config.num_heads} does not divide d_model {config.d_model}"
    for stack in config.stacks:
        side = "src" if stack == "encoder" else "tgt"
        size, pad_id = config.vocab_size(stack), config.pad_id(stack)
        if not size:
            yield f"{side}_vocab_size is required, because the {stack} has layers"
        if pad_id is not None and pad_id >= size:
            yield f"{side}_pad_id {pad_id} is outside the vocabulary ({side}_vocab_size {size})"
    if config.shares_token_table and config.src_vocab_size != config.tgt_vocab_size:
        yield (
            f"tie_embeddings {config.tie_embeddings!r} needs equal vocabularies, but "
            f"src_vocab_size is {config.src_vocab_size} and tgt_vocab_size is "
            f"{config.tgt_vocab_size}"
        )
    if config.task_head in ("sequence", "tokens") and not config.labels:
        yield f"task_head {config.task_head!r} needs labels, a list of their names"


def _positions(config: "TransformerConfig") -> Iterator[str]:
    turned = config.d_rotary
    if config.d_model % 2 and config.positions.startswith("sinusoidal"):
        yield (
            f"d_model {config.d_model} is odd, but {config.positions} positions pair each sine "
            "with a cosine"
        )
    if config.positions.startswith("rotary") and (turned % 2 or not turned):
        head = f"a head of {config.d_head} with rotary_fraction {config.rotary_fraction}"
        what = "d_shared_key" if config.d_latent else head
        yield f"rotary positions turn pairs of dimensions, but {what} has {turned} to turn"
    spread = config.fast_turns - config.rotary_slow_turns  # YaRN may also switch at one pair
    is_disordered = {"llama3": spread <= 0, "yarn": spread < 0}.get(config.rotary_scaling)
    if turned and is_disordered:
        yield (
            f"rotary_fast_turns {config.fast_turns} must exceed rotary_slow_turns "
            f"{config.rotary_slow_turns}"
        )
    for name in ("rotary_short_factors", "rotary_long_factors"):
        if config.rotates_by_length and len(getattr(config, name) or ()) != turned // 2:
            yield f"rotary_scaling 'long' needs {turned // 2} {name}, one for each pair"
    buckets, distance = config.relative_buckets, config.relative_max_distance
    if config.positions == "relative" and distance <= buckets / 2:
        yield f"relative_max_distance {distance} must exceed half of relative_buckets {buckets}"


def _mixers(config: "TransformerConfig") -> Iterator[str]:
    has_delta, (heads, key_heads, _, _) = "d" in config.mixer_pattern, config.delta_sizes
    if config.num_heads % config.kv_heads:
        yield f"num_kv_heads {config.kv_heads} does not divide num_heads {config.num_heads}"
    if has_delta and heads % key_heads:
        yield f"delta_key_heads {key_heads} does not divide delta_heads {heads}"
    if has_delta and config.positions == "relative":
        yield "positions 'relative' needs attention in every layer, but mixer_pattern has a d"
    decoders_only = {
        "d_latent": config.d_latent,
        "a d in mixer_pattern": has_delta,
        "rotary_scaling 'long'": config.rotates_by_length,
    }
    for name, is_set in decoders_only.items():
        if is_set and config.has_encoder:
            yield f"{name} is for a decoder alone, but num_encoder_layers is not 0"
    not_in_latent = {
        "num_kv_heads": config.kv_heads != config.num_heads,
        "rotary_fraction": config.rotary_fraction != 1,
        "qk_norm": config.qk_norm,
        "attention_gate": config.attention_gate,
    }
    for name, is_set in not_in_latent.items():
        if is_set and config.d_latent:
            yield f"latent attention (d_latent) has no {name}"


def _wiring(config: "TransformerConfig") -> Iterator[str]:
    for name, needed in _NEEDS.items():
        if getattr(config, name) and not getattr(config, needed):
            yield f"{name} adds to {needed}: set {needed} too"
    if config.norm_after_sublayer and config.norm_first:
        yield "norm_after_sublayer excludes norm_first: for a norm on both sides, set sandwich_norm"
    if config.residual_scale != 1 and config.normalizes_sums:
        yield "residual_scale needs norm_first or norm_after_sublayer"


def _experts(config: "TransformerConfig") -> Iterator[str]:
    experts, groups, chosen = config.num_experts, config.expert_groups, config.experts_per_token
    if not experts:
        return
    if experts < chosen:
        yield f"experts_per_token {chosen} exceeds num_experts {experts}"
    if experts % groups:
        yield f"expert_groups {groups} does not divide num_experts {experts}"
    if config.groups_per_token > groups:
        yield f"groups_per_token {config.groups_per_token} exceeds expert_groups {groups}"
    if (within := config.groups_per_token * experts // groups) < chosen:
        yield f"experts_per_token {chosen} exceeds the {within} experts of groups_per_token groups"
    if config.shared_expert_gate and not config.d_shared_expert:
        yield "shared_expert_gate adds to d_shared_expert: set d_shared_expert too"
