"""The first few layers of a model: as many as it takes to have one of every kind.

They keep their numbers, so a setting such as "every fourth layer" needs no change.
"""

import re
from collections import defaultdict
from contextlib import suppress

from triptych.models import foreign
from triptych.models.shrink.sizes import as_table
from triptych.system.config_files import Table
from triptych_specs.errors import InputError

_DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
_LAYER_NUMBERS = r".*layers?(_ids|_idxs?|_indices|_indexes)?"
_OF_ITS_PLACE = r"layer_(idx?|num|index)|num_(hidden_)?layers|store_full_length_kv"
_SHARING = "num_kv_shared_layers"

Traits = dict[str, str]  # of a layer: the class, settings and shapes of each of its modules


def with_fewer_layers(table: Table) -> Table:
    """A cut that changes any layer that it leaves is not made."""
    text = table.get("text_config") or table
    if text.get(_SHARING):  # the last layers, which use the keys of earlier ones
        alone = with_fewer_layers(_with_text(table, {_SHARING: 0}))
        half = (alone.get("text_config") or alone).get("num_hidden_layers")
        if half and 2 * half < text["num_hidden_layers"]:
            config = as_table(foreign.read_config(table))
            return _with_text(_cut(table, config, 2 * half), {_SHARING: half})
    config = as_table(foreign.read_config(table))
    texts = (each.get("text_config") or each for each in (config, table))
    depth = max((x for text in texts for x in _depths(text).values()), default=0)
    layers = _layers(table, depth)
    # Neither a layer's place makes a kind, nor anything else that differs in most layers.
    names = {x for layer in layers for x in layer if not re.search(_OF_ITS_PLACE, x)}
    names = {x for x in names if len({layer.get(x) for layer in layers}) <= max(depth // 2, 1)}
    kinds = [{name: layer[name] for name in names & layer.keys()} for layer in layers]
    needed = max((kinds.index(kind) + 1 for kind in kinds), default=depth)
    for fewer in (needed + 1, needed):  # one more shows the pattern starting again
        with suppress(InputError):
            cut = _cut(table, config, min(max(fewer, 2), depth))
            kept = _layers(cut, min(max(fewer, 2), depth))
            if kept and all(a.items() <= b.items() for a, b in zip(kinds, kept, strict=False)):
                return cut
    return table


def _with_text(table: Table, changes: Table) -> Table:
    inner = table.get("text_config")
    return table | ({"text_config": inner | changes} if inner else changes)


def _layers(table: Table, depth: int) -> list[Traits]:
    import torch

    model, layers = foreign.build_empty(table), defaultdict[int, Traits](dict)
    stacks = [
        (name, stack)
        for name, stack in model.named_modules()
        if isinstance(stack, torch.nn.ModuleList) and not re.search(r"\.\d", name)
    ]
    for path, stack in (x for x in stacks if len(x[1]) == depth):
        for index, layer in enumerate(stack):
            layers[index] |= {f"{path}.{k}": str(x.shape) for k, x in layer.state_dict().items()}
            for name, module in layer.named_modules(prefix=path):
                settings = vars(module) | {"class": type(module).__name__}
                simple = (x for x in settings.items() if isinstance(x[1], int | str | None))
                layers[index] |= {f"{name}:{key}": str(value) for key, value in simple}
    for key, value in model.config.get_text_config().to_dict().items():
        if isinstance(value, list) and len(value) == depth and key.endswith("types"):
            for index, each in enumerate(value):
                layers[index][key] = str(each)
    return list(layers.values())


def _depths(table: Table) -> dict[str, int]:
    return {key: x for key, x in table.items() if re.fullmatch(_DEPTH, key) and type(x) is int}


def _cut(table: Table, config: Table, fewer: int, depth: int = 0) -> Table:
    """`config` is the table with its defaults. Stacks for images and sound get two layers."""
    depths = _depths(config) | _depths(table)
    depth, cut = max(depths.values(), default=depth), dict(table)
    extra = config.get("num_nextn_predict_layers") or 0  # which some lists go on to describe
    for key, value in table.items():
        if key == "per_layer_config" and value:
            cut[key] = {layer: x for layer, x in value.items() if int(layer) < fewer}
        elif isinstance(value, dict):
            inner = config.get(key) or {}
            is_tower = key != "text_config" and _depths(inner)
            cut[key] = _cut(value, inner, 2 if is_tower else fewer, depth)
        elif isinstance(value, list) and _are_layer_numbers(key, value):
            cut[key] = [x for x in value if x < fewer + ("kda_layers" in table)]  # it counts from 1
        elif _has_one_for_each(key, value, depth, extra):
            cut[key] = value[:fewer] + value[depth:] if fewer < depth else value
    return cut | {key: fewer for key, old in depths.items() if old > fewer}


def _are_layer_numbers(key: str, values: list[object]) -> bool:
    is_numbers = all(type(x) is int for x in values) and len(set(values)) == len(values)
    return is_numbers and bool(re.fullmatch(_LAYER_NUMBERS, key))


def _has_one_for_each(key: str, value: object, depth: int, extra: int) -> bool:
    kind = (list, str) if key.endswith("pattern") else list
    return isinstance(value, kind) and "token" not in key and len(value) in (depth, depth + extra)
