"""What a model's attributes say about it. They are guesses to start from, and no evidence."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping

from triptych.verify.user_models.arrays import framework_of, is_a
from triptych.verify.user_models.contents import contents
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

# Config fields, and what models call them.
_FIELDS = {
    "layer_norm_eps": "eps|epsilon|variance_epsilon",
    "rotary_base": "rope_theta|rope_base|rotary_emb_base|theta",
    "rotary_fraction": "partial_rotary_factor|rotary_pct|rotary_percentage",
    "rotary_factor": "factor",
    "rotary_original_len": "original_max_position_embeddings|original_context_length",
    "rotary_slow_turns": "low_freq_factor|beta_slow",
    "rotary_fast_turns": "high_freq_factor|beta_fast",
    "rotary_magnitude": "attention_factor",
    "relative_max_distance": "relative_attention_max_distance|max_distance",
    "attention_scale": "attention_multiplier",
    "attention_cap": "attn_logit_softcapping",
    "experts_per_token": "num_experts_per_tok(en)?|top_k|num_activated_experts",
}
_WHOLE = ("rotary_original_len", "relative_max_distance", "experts_per_token")
_LONGEST = (
    "max_(seq|sequence)?_?len(gth)?|block_size|context_(length|size)|max_position_embeddings|n_ctx"
)
_PAD_IDS = "(src_|tgt_|trg_)?(pad_id|pad_idx|pad_token_id|padding_idx)"
_POSITIONS = re.compile(r"(?i:rotary|rope|freq)|Pos(?!t)|(?<![a-z])(pos(?!t)|w?pe\b)")


class Hints:
    def __init__(self, module: object) -> None:
        fields = dataclasses.fields(module) if dataclasses.is_dataclass(module) else ()
        self._items = contents([module, *(getattr(module, x.name, None) for x in fields)])
        holders = [item.value for item in self._items]
        tables = (x if isinstance(x, Mapping) else getattr(x, "__dict__", {}) for x in holders)
        self._entries = [
            entry for table in tables for entry in table.items() if isinstance(entry[0], str)
        ]
        self.classes = {type(holder).__name__ for holder in holders}
        self.config = next((x for x in holders if isinstance(x, TransformerConfig)), None)

    def numbers(self, names: str) -> list[float]:
        found = (value for key, value in self._entries if re.fullmatch(names, key))
        return list(dict.fromkeys(value for value in found if type(value) in (int, float)))

    @property
    def pad_ids(self) -> list[int]:
        return [value for value in self.numbers(_PAD_IDS) if type(value) is int]

    @property
    def max_len(self) -> int | None:
        return next((x for x in self.numbers(_LONGEST) if type(x) is int and x > 1), None)

    @property
    def sizes(self) -> list[int]:
        """Every whole number that it keeps, and the length of every axis of its arrays."""
        arrays = (item.value for item in self._items if framework_of(item.value))
        lazy = ("torch.nn.parameter", "UninitializedTensorMixin")
        axes = [size for array in arrays if not is_a(array, *lazy) for size in array.shape]
        return sorted({*axes, *(value for _, value in self._entries if type(value) is int)})

    def position_parts(self) -> Iterator[str]:
        """Arrays and classes whose names say that they encode positions."""
        paths = (item.path.partition(".")[2] for item in self._items if framework_of(item.value))
        return filter(_POSITIONS.search, (*paths, *sorted(self.classes)))

    def applied_to(self, config: TransformerConfig) -> TransformerConfig:
        """The config with each guess that is valid."""
        guesses = {
            field: found[0] for field, names in _FIELDS.items() if (found := self.numbers(names))
        }
        if epsilons := self.numbers(_FIELDS["layer_norm_eps"]):  # of which a wrong one is larger
            guesses["layer_norm_eps"] = min(epsilons)
        guesses = {field: x if field in _WHOLE else float(x) for field, x in guesses.items()}
        if scalars := self.numbers("query_pre_attn_scalar"):
            guesses["attention_scale"] = abs(scalars[0] or 1) ** -0.5
        kinds = [
            x for key, x in self._entries if key in ("rope_type", "type") and isinstance(x, str)
        ]
        kinds += ["llama3"] * bool(self.numbers("low_freq_factor"))
        for field, value in (*guesses.items(), *(("rotary_scaling", kind) for kind in kinds)):
            with contextlib.suppress(InputError):
                config = config.replace(**{field: value})
        return config
