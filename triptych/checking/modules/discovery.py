"""Running a model once to learn its config and the place of each weight."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from triptych.checking.modules.adapter import Adapter, output_of
from triptych.checking.modules.inventory import HEAD_COUNTS, Call, Subject, Use
from triptych.checking.modules.pairing import Pairing, pair
from triptych.checking.modules.slots import Slot, matrix, vector
from triptych.checking.modules.units import find_units, model_width
from triptych.checking.port import PortCrash, as_numpy, their_code
from triptych.checking.preparation import SIZES
from triptych.running.batches import Ids
from triptych.system.config_files import make_config
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.errors import InputError, did_you_mean, first_few
from triptych_specs.shapes import weight_shapes

BOTH: tuple[Stack, ...] = ("encoder", "decoder")
ENCODER_ADVICE = (
    "To check an encoder, such as a masked language model, have `call` return the states "
    "before that layer"
)


def default_call(model: Any, src: Any, tgt: Any) -> Any:
    return model(*(ids for ids in (src, tgt) if ids is not None))


def discover(
    subject: Subject, call: Call, given: Mapping[str, Any], overrides: Mapping[str, str]
) -> tuple[Adapter, bool]:
    """The adapter, and whether the norms seem to come first."""
    sides, ids, uses = _record(subject, call)
    if loose := dict.fromkeys(use.name for use in uses if use.name not in subject.tensors):
        raise InputError(
            f"the model keeps layers in a plain Python container ({first_few(loose)}), so they are "
            "never trained, saved or moved: use nn.ModuleList, nn.ModuleDict or nn.ParameterList"
        )
    uses = [use for use in uses if not subject.tensors[use.name].fixed]
    if not uses:
        raise InputError(
            "`call` used none of the model's parameters: it must run its first argument"
        )
    width = model_width([subject.tensors[use.name] for use in uses])
    uses = _without_side_branches(subject, call, sides, ids, uses)
    single: Stack = "decoder" if sides == ("decoder",) else "encoder"
    units = find_units(subject.tensors, uses, width)
    # A single stack may be given its ids through either argument.
    used = ids if len(sides) == 2 else dict.fromkeys(BOTH, ids[sides[0]])
    if len(sides) == 2 and (side := _only_side(subject, call, ids, uses)):
        sides, single, used = BOTH, side, dict.fromkeys(BOTH, ids[side])
    pairing = pair(units, width, used, _declared_stack(given) or single)
    if _declared_stack(given) == "encoder" and not pairing.fields["num_encoder_layers"]:
        raise InputError(f"it ends in a layer over the vocabulary. {ENCODER_ADVICE}")
    config = _config(subject, pairing, given)
    adapter = Adapter(subject, call, sides, config, pairing.slots)
    changes = {name: _slot(adapter, name, theirs) for name, theirs in overrides.items()}
    adapter = adapter.with_slots(changes)
    shapes = weight_shapes(config)
    slots = {name: adapter.slots[name] for name in shapes if name in adapter.slots}
    for name, slot in slots.items():
        size = sum(piece.size for piece in slot)
        spare_rows = size > math.prod(shapes[name]) and "positions" in name
        if size != math.prod(shapes[name]) and not spare_rows and name not in adapter.scalars:
            raise InputError(
                f"{slot[0]} has {size:,} values, but our {name} has shape {shapes[name]}"
            )
    return replace(adapter, slots=slots), pairing.norm_first


def _declared_stack(given: Mapping[str, Any]) -> Stack | None:
    """The only stack, if the caller said that the other has no layers."""
    if given.get("num_decoder_layers") == 0:
        return "encoder"
    return "decoder" if given.get("num_encoder_layers") == 0 else None


def _arguments(sides: tuple[Stack, ...], ids: dict[Stack, Ids]) -> tuple[Ids | None, Ids | None]:
    src, tgt = (ids[side] if side in sides else None for side in BOTH)
    return src, tgt


def _record(subject: Subject, call: Call) -> tuple[tuple[Stack, ...], dict[Stack, Ids], list[Use]]:
    """The first way of calling that works: with both arguments, or with one."""
    failures = []
    random = np.random.default_rng(0)
    for rows, src_len, tgt_len in SIZES:
        ids: dict[Stack, Ids] = {  # ids 1 and 2, which any vocabulary has and no positions equal
            "encoder": random.integers(1, 3, (rows, src_len)),
            "decoder": random.integers(1, 3, (rows, tgt_len)),
        }
        ids["encoder"][:, 0], ids["decoder"][:, 0] = 2, 2
        for sides in (BOTH, BOTH[:1], BOTH[1:]):
            if call is default_call and sides == BOTH and _takes_one_input(subject.model):
                continue
            try:
                with their_code("the model"):
                    uses = subject.record(call, *_arguments(sides, ids))
            except PortCrash as crash:
                failures.append(crash)
                continue
            return sides, ids, uses
    if call is default_call:
        failures[0].args = (f"{failures[0]} (say how to run it: call=lambda model, src, tgt: ...)",)
    raise failures[0]


def _takes_one_input(model: Any) -> bool:
    """A second parameter with a default is a mask or labels, unless it is named as a target."""
    parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    if len(parameters) < 2:
        return not parameters or parameters[0].kind != parameters[0].VAR_POSITIONAL
    second = parameters[1]
    return second.default is not second.empty and not second.name.startswith(("tgt", "trg", "dec"))


def _only_side(
    subject: Subject, call: Call, ids: dict[Stack, Ids], uses: list[Use]
) -> Stack | None:
    """The argument that a call reads, if it reads only one."""
    with their_code("the model"):
        outputs = [
            as_numpy(output_of(subject.run(call, *_arguments(BOTH, ids | other))), "output")
            for other in ({}, *({side: 3 - ids[side]} for side in BOTH))
        ]
    looked_up = [sorted(use.ids.flat) for use in uses if use.ids is not None]
    read = [
        side
        for side, output in zip(BOTH, outputs[1:], strict=True)
        if sorted(ids[side].flat) in looked_up
        or (not looked_up and not np.array_equal(output, outputs[0]))
    ]
    return read[0] if len(read) == 1 else None


def _without_side_branches(
    subject: Subject, call: Call, sides: tuple[Stack, ...], ids: dict[Stack, Ids], uses: list[Use]
) -> list[Use]:
    """Drop what is computed last and never reaches the output, such as BERT's pooler."""
    while len(uses) > 1 and sum(use.name == uses[-1].name for use in uses) <= 2:
        tensor = subject.tensors[uses[-1].name]
        subject.load({tensor.name: np.full(tensor.shape, np.nan, np.float32)})
        with their_code("the model"):
            output = as_numpy(output_of(subject.run(call, *_arguments(sides, ids))), "output")
        subject.load({tensor.name: np.ones(tensor.shape, np.float32)})
        if np.isnan(output).any():
            break
        uses = [use for use in uses if use.name != tensor.name]
    return uses


def _config(subject: Subject, pairing: Pairing, given: Mapping[str, Any]) -> TransformerConfig:
    fields = dict(pairing.fields)
    for field, part in (("attention_bias", "attention."), ("feed_forward_bias", "feed_forward.")):
        fields[field] = any(part in name and name.endswith("bias") for name in pairing.slots)
    fields["output_bias"] = "output.bias" in pairing.slots or not fields["num_decoder_layers"]
    if given.get("position_offset") and "max_len" in fields:
        fields["max_len"] -= given["position_offset"]
    query = next(slot for name, slot in pairing.slots.items() if name.endswith("query.weight"))
    counts = [len(query)] if len(query) > 1 else subject.hints(HEAD_COUNTS)
    heads = next((count for count in counts if count > 0 and fields["d_model"] % count == 0), None)
    if heads is None and "num_heads" not in given:
        raise InputError("its tensors do not show how many heads it has: pass num_heads")
    config = make_config({**fields, "num_heads": heads, **given})
    inferred = weight_shapes(make_config({**fields, "num_heads": config.num_heads}))
    for key in given:
        alone = weight_shapes(
            make_config({**fields, "num_heads": config.num_heads, key: given[key]})
        )
        if alone != inferred and key not in ("position_offset", "max_len"):
            shown = fields.get(key, TransformerConfig.model_fields[key].default)
            raise InputError(f"{key}={given[key]!r} was given, but its tensors show {shown!r}")
    return config


def _slot(adapter: Adapter, name: str, theirs: str) -> Slot:
    """The slot for an override, which names a tensor or a part of one as the pairing shows it."""
    shapes, tensors = weight_shapes(adapter.config), adapter.subject.tensors
    if name not in shapes:
        raise InputError(f"pairing: we have no weight {name!r}{did_you_mean(name, shapes)}")
    known = {str(slot[0]): slot for slot in adapter.slots.values()}
    if theirs in known:
        return known[theirs]
    if theirs not in tensors:
        hint = did_you_mean(str(theirs), [*known, *tensors])
        raise InputError(f"pairing: the model has no tensor {theirs!r}{hint}")
    tensor, shape = tensors[theirs], shapes[name]
    if math.prod(tensor.shape) != math.prod(shape):
        raise InputError(f"pairing: {theirs} has shape {tensor.shape}, but {name} has {shape}")
    return (
        vector(tensor) if len(shape) == 1 else matrix(tensor, shape[0], tensor.kind == "out_first"),
    )
