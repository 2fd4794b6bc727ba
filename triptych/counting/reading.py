"""From MODEL to what is known of it: by our formulas if they cover it, or else by transformers."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.counting.subject import TOWERS, Subject
from triptych.models.costs.formulas import idle_parameters, parameters_by_part
from triptych.models.costs.state import states_of
from triptych.models.sources import ModelName, find, is_checkpoints, resolve, source_in
from triptych.system.config_files import Table, make_config, read_table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean, require_at_least
from triptych_specs.layers import each_part

if TYPE_CHECKING:
    from triptych.counting.foreign_parts import Foreign

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def read_subject(model: ModelName, overrides: Mapping[str, object]) -> Subject:
    if isinstance(model, TransformerConfig):
        return _by_formulas(Subject(name="model"), resolve(model, overrides).config)
    found = find(model)
    path, files = (
        (found, None) if isinstance(found, Path) else (found.require("config.json"), found)
    )
    table = read_table(path)
    if beside := files and files.json("hf_quant_config.json"):  # as NVIDIA first published it
        table, found = {"quantization_config": beside.get("quantization")} | table, path
    subject = Subject(name=str(model), table=table)
    if not files and not is_checkpoints(table):
        return _by_formulas(subject, make_config({**table, **overrides}))
    from triptych.counting.foreign_parts import Foreign
    from triptych.counting.published import read_published

    if not isinstance(text := table.get("text_config") or {}, dict):
        raise InputError(f"text_config must hold keys and values, not {text!r:.80}")
    theirs, source = Foreign(table), None
    if _is_ours(subject, theirs):
        source = source_in(subject.name, found, overrides, need_weights=False)
        _by_formulas(subject, source.config)
        if "task head" in source.left_out:
            subject.notes.append("The total leaves out the task head.")
        if "vision model" in source.left_out:
            with subject.trying("the towers, which the total leaves out"):
                subject.parts.update({part: theirs.sizes[part] for part in TOWERS})
                subject.notes += theirs.made_up()
    else:
        keys: Table = dict(overrides)
        max_len = keys.pop("max_len", None)  # our name, so that one setting serves several models
        require_at_least(1, max_len=max_len)
        subject.table = _overridden(table, keys)
        _by_transformers(subject, Foreign(subject.table) if keys else theirs)
        subject.max_len = max_len or subject.max_len
    if not overrides:
        read_published(subject, theirs, files, source)
    elif (original := read_subject(model, {})).parts == subject.parts:  # as with a longer max_len
        subject.published, subject.dtype, subject.notes = (
            original.published,
            original.dtype,
            original.notes,
        )
    return subject


def _is_ours(subject: Subject, theirs: "Foreign") -> bool:
    from triptych.models.checkpoints.families import FAMILIES, family_of

    table, refusal = subject.table, None
    named = str(table.get("model_type", ""))
    try:
        read_as = family_of(table).table.get("model_type", named)
    except InputError as error:
        if "format_version" in table or not (named or table.get("architectures")):
            raise
        refusal = error
        try:
            read_as = theirs.model.config.model_type
        except InputError as failure:
            raise (refusal if named in FAMILIES else failure) from None
    if refusal and named in FAMILIES:
        subject.notes.append(f"Our own model cannot be this one: {refusal}.")
    if named and read_as != named:
        subject.notes.append(f"Its model_type, {named}, is counted as {read_as}.")
    return refusal is None


def _by_formulas(subject: Subject, config: TransformerConfig) -> Subject:
    parts = each_part(config, *config.stacks)
    buffers = ((n, x) for n, _, part in parts for x in part.stored() if x.kind == "buffers")
    subject.config, subject.max_len, subject.states = config, config.max_len, states_of(config)
    subject.parts, subject.idle = parameters_by_part(config), idle_parameters(config)
    subject.extras["buffer"] = sum(times * math.prod(x.shape) for times, x in buffers)
    return subject


def _by_transformers(subject: Subject, theirs: "Foreign") -> None:
    from triptych.counting.foreign_state import states_in_cache

    model, subject.parts = theirs.model, theirs.sizes
    subject.built_as = type(model).__name__
    subject.notes += theirs.made_up()
    every = sum(x.numel() for _, x in model.named_parameters(remove_duplicate=False))
    subject.extras["tied copy"] = every - subject.parts.total()
    subject.extras["buffer"] = sum(x.numel() for x in model.state_dict().values()) - every
    limits = (getattr(model.config.get_text_config(), key, None) for key in _LIMITS)
    subject.max_len = next((x for x in limits if isinstance(x, int) and x > 0), None)
    with subject.trying("the active parameters"):
        subject.idle = theirs.idle_parameters()
    with subject.trying("the state"):
        subject.states = states_in_cache(model)


def _overridden(table: Table, overrides: Mapping[str, object]) -> Table:
    """Without a config of ours to change, they are keys of config.json or of its text model."""
    text = table.get("text_config") or {}
    for key in overrides.keys() - table.keys() - text.keys():
        raise InputError(f"config.json has no {key!r}{did_you_mean(key, table | text)}")
    if text:
        table = table | {"text_config": {key: overrides.get(key, x) for key, x in text.items()}}
    return {key: overrides.get(key, x) for key, x in table.items()}
