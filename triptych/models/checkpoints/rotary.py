"""Rotary positions in a config.json, in both of transformers' spellings."""

import math
from collections.abc import Callable, Mapping

from triptych.models.checkpoints.equivalence import Fields, spelled_out
from triptych.models.checkpoints.family import Rule, unsupported
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

_SCALINGS = {"default": "none", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}
_ORIGINAL, _FRACTION = "original_max_position_embeddings", "partial_rotary_factor"


def rotary(
    base_key: str = "rope_theta",
    fraction_key: str | None = None,
    scalings: Mapping[str, str] = _SCALINGS,
) -> Rule:
    """The same in every layer. Only a family with a `fraction_key` can turn part of a head."""

    def read(table: Table) -> Fields:
        own = dict(table.get("rope_scaling") or table.get("rope_parameters") or {})
        if any(isinstance(value, dict) for value in own.values()):
            raise unsupported("rope_parameters", own)
        fraction = table.get(fraction_key or _FRACTION)
        parameters = {"rope_theta": table[base_key], _FRACTION: fraction} | own
        if table.get(_ORIGINAL):
            parameters[_ORIGINAL] = table[_ORIGINAL]
        return _fields(
            parameters, table["max_position_embeddings"], fraction_key is not None, scalings
        )

    def write(config: TransformerConfig) -> Table:
        return ({fraction_key: config.rotary_fraction} if fraction_key else {}) | {
            "max_position_embeddings": config.max_len,
            base_key: config.rotary_base,
            "rope_scaling": _scaling(config),
        }

    return Rule(read, write)


PARTIAL_ROTARY = rotary(fraction_key=_FRACTION)


def sharpening(factor: float, weight: float) -> float:
    """YaRN's factor on Q and on K."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rotary_by_layer_type(window_base: Callable[[Table], float]) -> Rule:
    """The layers with a window may have another base, and then have no scaling."""

    def read(table: Table) -> Fields:
        by_type, max_len = table.get("rope_parameters") or {}, table["max_position_embeddings"]
        if not by_type.keys() <= {"full_attention", "sliding_attention"}:
            raise unsupported("rope_parameters", by_type)
        full = by_type.get("full_attention", {"rope_type": "default"}) or {}
        full = {"rope_theta": table["rope_theta"]} | full | (table.get("rope_scaling") or {})
        local = {"rope_theta": window_base(table)} | (by_type.get("sliding_attention") or {})
        # Inside the layer types, transformers takes no notice of YaRN's `truncate`.
        fields, windowed = (
            _fields({_FRACTION: table.get(_FRACTION)} | x | {"truncate": True}, max_len, False)
            | {"max_len": max_len}
            for x in (full, local)
        )
        if windowed == fields:
            return fields
        if windowed["rotary_scaling"] != "none":
            raise unsupported("rope_parameters.sliding_attention", local)
        return fields | {"window_rotary_base": local["rope_theta"]}

    def write(config: TransformerConfig) -> Table:
        full = {"rope_type": "default", "rope_theta": config.rotary_base} | (_scaling(config) or {})
        local = {"rope_type": "default", "rope_theta": config.window_rotary_base}
        by_type = {
            "full_attention": full,
            "sliding_attention": local if local["rope_theta"] else full,
        }
        return rotary().write(config) | {"rope_parameters": by_type}

    return Rule(read, write)


def _fields(
    parameters: Table, max_len: int, is_partial: bool, scalings: Mapping[str, str] = _SCALINGS
) -> Fields:
    """Our config's fields, with `max_len` raised to the context that the scaling is meant for."""
    fraction = 1.0 if parameters[_FRACTION] is None else parameters[_FRACTION]
    if fraction != 1 and not is_partial:  # transformers would turn the whole head, or fail
        raise unsupported(_FRACTION, fraction)
    kind = str(parameters.get("rope_type", parameters.get("type", "default")))
    if kind not in scalings:
        raise unsupported("rope_type", kind)
    fields: Fields = {
        "positions": "rotary_halves",
        "rotary_base": parameters["rope_theta"],
        "rotary_fraction": fraction,
        "rotary_scaling": scalings[kind],
        "max_len": max_len,
    }
    if kind == "default":
        return fields
    original = parameters.get(_ORIGINAL) or max_len
    is_long = scalings[kind] == "long"
    factor = parameters.get("factor") if is_long else parameters["factor"]
    factor = max_len / original if factor is None else factor
    if is_long:
        usual = math.sqrt(1 + math.log(factor, original)) if factor > 1 else 1.0
        return fields | {
            "rotary_original_len": original,
            "rotary_short_factors": parameters["short_factor"],
            "rotary_long_factors": parameters["long_factor"],
            "rotary_magnitude": parameters.get("attention_factor") or usual,
        }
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


def _scaling(config: TransformerConfig) -> Table | None:
    """The inverse of `_fields`, in the spelling that transformers 4 and 5 both read."""
    kind, fields = config.rotary_scaling, spelled_out(config)
    if kind == "none":
        return None
    if kind == "long":
        return {
            "rope_type": "longrope",
            "short_factor": list(config.rotary_short_factors or ()),
            "long_factor": list(config.rotary_long_factors or ()),
            "attention_factor": fields["rotary_magnitude"],
        }
    scaling: Table = {"rope_type": kind, "factor": config.rotary_factor}
    if kind == "linear":
        return scaling
    slow, fast = config.rotary_slow_turns, fields["rotary_fast_turns"]
    scaling[_ORIGINAL] = fields["rotary_original_len"]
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
    return sharpening(factor, above) / sharpening(factor, below) if above and below else None
