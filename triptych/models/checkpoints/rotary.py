"""Rotary positions in a config.json, in both of transformers' spellings."""

import math
from collections.abc import Mapping
from typing import Any

from triptych.models.checkpoints.equivalence import spelled_out
from triptych.models.checkpoints.family import Table, unsupported
from triptych_specs.config import TransformerConfig

_SCALINGS = {"default": "none", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}


def rope_parameters(table: Table, **defaults: Any) -> dict[str, Any]:
    """`rope_scaling` or else `rope_parameters`, over the settings that stand beside them."""
    parameters = defaults | dict(table.get("rope_scaling") or table.get("rope_parameters") or {})
    if any(isinstance(value, Mapping) for value in parameters.values()):
        raise unsupported("rope_parameters", table.get("rope_parameters"))
    if original := table.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original
    return parameters


def rotary_fields(parameters: Table, max_len: int) -> dict[str, Any]:
    """Our config's fields, with `max_len` raised to the context that the scaling is meant for."""
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind not in _SCALINGS:
        raise unsupported("rope_type", kind)
    fields = {
        "positions": "rotary_halves",
        "rotary_base": parameters["rope_theta"],
        "rotary_scaling": _SCALINGS[kind],
        "max_len": max_len,
    }
    if kind == "default":
        return fields
    original = parameters.get("original_max_position_embeddings") or max_len
    factor = parameters["factor"]
    factor = max_len / original if factor is None else factor
    fields["rotary_factor"] = factor
    if kind == "llama3":
        return fields | {
            "rotary_original_len": original,
            "rotary_slow_turns": parameters["low_freq_factor"],
            "rotary_fast_turns": parameters["high_freq_factor"],
        }
    fields["max_len"] = max(max_len, int(original * factor))
    if kind == "linear":
        return fields
    return fields | {
        "rotary_original_len": original,
        "rotary_slow_turns": parameters.get("beta_slow") or 1,
        "rotary_fast_turns": parameters.get("beta_fast") or 32,
        "rotary_truncate": bool(parameters.get("truncate", True)),
        "rotary_magnitude": _yarn_magnitude(parameters, factor),
    }


def rope_scaling(config: TransformerConfig) -> dict[str, Any] | None:
    """The inverse of `rotary_fields`, in the spelling that transformers 4 and 5 both read."""
    kind, fields = config.rotary_scaling, spelled_out(config)
    if kind == "none":
        return None
    scaling: dict[str, Any] = {"rope_type": kind, "factor": config.rotary_factor}
    if kind == "linear":
        return scaling
    slow, fast = config.rotary_slow_turns, fields["rotary_fast_turns"]
    scaling["original_max_position_embeddings"] = fields["rotary_original_len"]
    if kind == "llama3":
        return scaling | {"low_freq_factor": slow, "high_freq_factor": fast}
    if config.rotary_magnitude is not None:
        scaling["attention_factor"] = config.rotary_magnitude
    return scaling | {"beta_slow": slow, "beta_fast": fast, "truncate": config.rotary_truncate}


def _yarn_magnitude(parameters: Table, factor: float) -> float | None:
    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]
    if factor <= 1:
        return 1.0
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    if above and below:
        return (1 + 0.1 * above * math.log(factor)) / (1 + 0.1 * below * math.log(factor))
    return None
