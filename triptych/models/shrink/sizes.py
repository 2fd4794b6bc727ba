"""Small sizes for a config.json of any architecture, chosen by the names of its keys.

Sizes that the model ties together stay tied, such as a width that its heads divide. The others all
differ, so that a swapped axis shows.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from triptych.system.config_files import Table

if TYPE_CHECKING:
    from triptych.models.foreign import PreTrainedConfig

VOCABULARY, CONTEXT, ORIGINAL_CONTEXT = 264, 256, 48
LONG = 56  # tokens, which cross every window and the original context
# YaRN acts at any length, but spares the pairs that turn `beta_fast` times in its original context.
# For 32 turns there must be such pairs, and a pair for each doubling of the wavelength.
_YARN_CONTEXT, _YARN_TURNED = 512, 48

_WIDTH = r"hidden_size|d_model|n_embe?d|dim|emb(ed)?_dim|model_dim"
_HEADS = r"(num|n)_(attention_|query_)?heads?|(num_)?((en|de)coder_)?(num_)?attention_heads"
_KEY_HEADS = r".*(key_value|kv)_(n_)?heads?|num_query_groups|num_attention_groups"
_HEAD_SIZE = r"(global_)?head_dim|d_kv|kv_channels|(attention_)?head_size"
_CONTEXT = r"max_position_embeddings|n_positions|n_ctx|max_seq(uence)?_len(gth)?"
_ORIGINAL = "original_max_position_embeddings"
_EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts?"
_CHOSEN = r".*experts_per_tok(en)?|top_k_experts|moe_(top_?)?k"
_FEED_FORWARD = r".*(intermediate|ffn|d_ff|n_inner|hidden_dim|mlp_dim).*"
_OF_IMAGES = r".*(image|patch|kernel|pool|merge|grid|codebook|stride|feature_size).*"

# The most that each of these may be.
_LIMITS = {
    r".*vocab(ulary)?(_size.*)?": VOCABULARY,
    r".*(sliding|local|attention)_window(_size)?|window_size|local_attention": 14,
    r"attention_chunk_size|relative_attention_max_distance": 22,
    r"floor_scale|(mamba_)?chunk_size": 8,
    r"linear_num_key_heads|(mamba_)?n_groups|mamba_num_groups|o_groups": 2,
    r"(mamba|ssm)_(n|num)_heads|n_mamba_heads|linear_num_value_heads": 8,
    r"index_(n|num)_heads": 4,
    r"index_topk": 11,
    r"index_head_dim": 64,
    r"qk_nope_head_dim|linear_key_head_dim": 28,
    r"v_head_dim|linear_value_head_dim": 20,
    r".*state_size|.*d_state": 12,
}


def with_small_sizes(
    table: Table, config: "PreTrainedConfig", heads: int, keep_head: bool
) -> Table:
    """`config` is what transformers reads in it. A default is written only if it has to change."""
    whole, text = _with_defaults(table, config), as_table(config.get_text_config())
    sizes = _Sizes(text, heads, keep_head)
    return _without_defaults(sizes.shrunk(whole), whole, table)


def as_table(config: "PreTrainedConfig") -> Table:
    """By way of JSON, in which every key is a string."""
    return dict(json.loads(json.dumps(config.to_dict(), default=str)))


class _Sizes:
    """Every stack gets the same width and heads, so that those which feed each other still fit."""

    def __init__(self, text: Table, heads: int, keep_head: bool) -> None:
        self.old_width, old_heads = _value(text, _WIDTH) or 1, _value(text, _HEADS) or 1
        head = text.get("head_dim") or _value(text, _HEAD_SIZE)
        self.old_head = head or max(self.old_width // old_heads, 1)
        self.old_vocabulary = text.get("vocab_size") or VOCABULARY
        self.old_context = _value(text, _CONTEXT) or 0
        self.heads = min(old_heads, heads)

        rotary = text.get("rotary_dim") or text.get("qk_rope_head_dim")
        fraction = _nested(text, "partial_rotary_factor|rotary_pct") or 1
        fraction = rotary / self.old_head if rotary else fraction
        # Enough pairs must turn for the base and the scaling to matter.
        scalings = set(_all_nested(text, "rope_type"))
        fewest = _YARN_TURNED if "yarn" in scalings else 32 if _nested(text, "factor") else 8
        turned = range(fewest, 129, 2)
        fitting = (x for x in range(16, 257, 8) if int(x * fraction) in turned)
        self.head = self.old_head if keep_head else next(fitting, self.old_head)
        self.old_pairs, self.pairs = (int(x * fraction) // 2 for x in (self.old_head, self.head))
        is_tied = old_heads * self.old_head == self.old_width and old_heads > 1
        self.width = self.heads * (self.head if is_tied else 72 // self.heads)

        old_original = _nested(text, _ORIGINAL) or self.old_context
        self.original = _YARN_CONTEXT if "yarn" in scalings else ORIGINAL_CONTEXT
        self.context = min(self.old_context, max(CONTEXT, self.original))
        if self.old_context > old_original:  # their ratio may stand for the scaling's factor
            self.context = int(self.original * self.old_context // old_original)
        elif "dynamic" in scalings:  # which scales what is longer than this
            self.context = ORIGINAL_CONTEXT
        self._taken = {self.width, self.heads * self.head, self.head, VOCABULARY, 16, 24, 32}
        self._free: dict[tuple[str, int], int] = {}
        self._token_ids: dict[int, int] = {}

    def shrunk(self, table: Table) -> Table:
        small = {key: self._shrunk(key, value, table) for key, value in table.items()}
        for key, rule in _DERIVED.items():
            if type(table.get(key)) is int and (value := rule(small, self.width)):
                small[key] = value
        return small

    def _shrunk(self, key: str, value: object, table: Table) -> object:
        if isinstance(value, dict):
            return self.shrunk(value)
        if key in ("dtype", "torch_dtype") and value:
            return "float32"
        if isinstance(value, list) and key.endswith("_factor"):  # one for each pair
            return [value[i * (len(value) - 1) // (self.pairs - 1)] for i in range(self.pairs)]
        if isinstance(value, list) and key == "mrope_section":  # which add up to the pairs
            rest = [max(x * self.pairs // sum(value), 1) for x in value[1:]]
            return [self.pairs - sum(rest), *rest]
        if isinstance(value, list):
            return [self._shrunk(key, each, table) for each in value]
        return self._size(key, value, table) if type(value) is int and value > 1 else value

    def _size(self, key: str, old: int, table: Table) -> int:
        def named(pattern: str) -> bool:
            return re.fullmatch(pattern, key) is not None

        if (
            named(r".*token_(ids?|index)|.*_tokens|pad(ding)?_(idx|index)")
            and old >= VOCABULARY / 2
        ):
            is_id = "token_" in key or old < self.old_vocabulary
            last = VOCABULARY - 1 - len(self._token_ids) % 100
            return self._token_ids.setdefault(old, last) if is_id else old
        if named(_CONTEXT) or (named(".*window.*") and old >= self.old_context > 0):
            return self.context or old  # a window that is never reached stays so
        if key == _ORIGINAL:
            return self.original
        if limit := next((limit for pattern, limit in _LIMITS.items() if named(pattern)), None):
            return min(old, limit)
        if named(_WIDTH):
            return self.width
        if named(_HEADS) or (named(".*heads") and old == _value(table, _HEADS)):
            return self.heads
        if named(_KEY_HEADS):
            is_second = old != _value(table, _KEY_HEADS) or self.heads % 2
            return next((n for n in (3 if is_second else 2, 2) if self.heads % n == 0), 1)
        if named(_HEAD_SIZE):
            return self.head if old <= self.old_head else 2 * self.head
        if named("rotary_dim|qk_rope_head_dim"):
            return 2 * self.pairs
        if named(_EXPERTS):
            return min(old, max(10, 3 * (_value(table, "n_group|num_expert_group") or 1)))
        if named(_CHOSEN):
            return min(old, 5)
        if not named(rf"{_FEED_FORWARD}|.*(size|dims?|rank|width|channels)(_\w+)?") or old <= 32:
            return old
        if named(_OF_IMAGES):
            return old
        if not named(_FEED_FORWARD) and old % self.old_width == 0:
            return old // self.old_width * self.width
        return self.head if old == self.old_head and "head" in key else self._free_size(key, old)

    def _free_size(self, key: str, old: int) -> int:
        """Near its old share of the width. Two stacks' sizes stay equal if they were."""
        role = re.sub("^(en|de)coder_", "", key), old
        if role not in self._free:
            size = 8 * min(max(round(old / self.old_width * self.width / 8), 5), 20)
            while size in self._taken:
                size += 8
            self._taken.add(size)
            self._free[role] = size
        return self._free[role]


def _inner(small: Table, width: int) -> int:
    return int((_value(small, "(mamba_)?expand") or 0) * width)


def _mamba_head(small: Table, width: int) -> int:
    return _inner(small, width) // (
        _value(small, "mamba_(n|num)_heads|n_mamba_heads|num_heads") or 1
    )


# Sizes that follow from others, from the small table and its width. 0 leaves one as it is.
_DERIVED: dict[str, Callable[[Table, int], int]] = {
    "qk_head_dim": lambda x, _: x.get("qk_nope_head_dim", 0) + x.get("qk_rope_head_dim", 0),
    "mamba_d_ssm": _inner,
    **dict.fromkeys(["mamba_d_head", "mamba_headdim"], _mamba_head),
    "head_dim": lambda x, width: _mamba_head(x, width) if "num_heads" in x else 0,
}


def _value(table: Table, pattern: str) -> int | None:
    found = (x for key, x in table.items() if re.fullmatch(pattern, key) and type(x) is int)
    return next(found, None)


def _nested(table: Table, pattern: str) -> float | None:
    return next((x for x in _all_nested(table, pattern) if isinstance(x, int | float)), None)


def _all_nested(table: Table, pattern: str) -> Iterator[object]:
    """The values that are set under such keys, at any depth."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _all_nested(value, pattern)
        elif value and re.fullmatch(pattern, key):
            yield value


def _with_defaults(table: Table, config: "PreTrainedConfig") -> Table:
    """Not those that are worked out from other keys, which will follow by themselves."""
    whole, resolved = dict(table), as_table(config)
    for key, value in resolved.items():
        inner = vars(config).get(key)
        if hasattr(inner, "get_text_config"):
            own = table.get(key) or {"model_type": inner.model_type}
            whole[key] = _with_defaults(own, inner)
        elif key == "rope_parameters" and _nested(value or {}, _ORIGINAL):
            spelling = "rope_scaling" if table.get("rope_scaling") else key
            own = table.get(spelling) or value
            whole[spelling] = own | {x: value[x] for x in value.keys() & {_ORIGINAL}}
        elif key not in table and isinstance(getattr(type(config), key, None), int | list | tuple):
            aliases = [alias for alias, name in config.attribute_map.items() if name == key]
            whole |= {} if table.keys() & set(aliases) else {key: value}
    return whole


def _without_defaults(small: Table, whole: Table, table: Table) -> Table:
    kept = {key: x for key, x in small.items() if key in table or x != whole[key]}
    inner = (key for key, x in kept.items() if isinstance(x, dict) and table.get(key))
    return kept | {key: _without_defaults(small[key], whole[key], table[key]) for key in inner}
