"""Which tokens are padding. They go uncompared, so nothing is taken for padding on a guess."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.inputs import inputs_for, own_config, parameters_of
from triptych.verify.diff.outputs import Mask, Padding
from triptych.verify.diff.sides import Side
from triptych.verify.recording.runs import Inputs
from triptych.verify.user_models.arrays import to_numpy
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError

_MASK = re.compile("mask|pad")
_TARGET = re.compile("decoder|tgt|trg|target(?!s)")  # `targets` are labels


def padding_of(chosen: Padding, sides: Sequence[Side], given: Inputs) -> Mask | None:
    """What the user chose, or else what an input marks."""
    if chosen is False:
        return None
    named = named_inputs(sides, given)
    if chosen is None:
        marked = (_marked_by(name, named) for name in named if _MASK.search(name))
        return next((mask for mask in marked if mask is not None), None)
    mask, ids = np.asarray(to_numpy(chosen)), ids_among(named)
    if not mask.ndim and mask.dtype.kind in "iu" and ids is not None:
        mask = ids == mask
    shapes = {array.shape[: mask.ndim] for array in given.arrays().values()}
    if mask.dtype != bool or mask.ndim not in (1, 2) or mask.shape not in shapes or mask.all():
        raise InputError("padding must be a pad id, or be True at some of the tokens")
    return np.atleast_2d(mask)


def named_inputs(sides: Sequence[Side], given: Inputs) -> dict[str, HostArray]:
    """By each side's names for them. Of an encoder-decoder's, only those of the target."""
    named: dict[str, HostArray] = {}
    for side in sides:
        if isinstance(side, Subject) and own_config(side):
            named |= inputs_for(side, given).arrays()
        elif isinstance(side, Subject):
            by_position = dict(zip(parameters_of(side), given.args, strict=False))
            named |= Inputs((), by_position).arrays()
    named |= given.arrays()
    return {name: x for name, x in named.items() if _TARGET.search(name)} or named


def ids_among(named: Mapping[str, HostArray]) -> HostArray | None:
    whole = (x for name, x in named.items() if x.dtype.kind in "iu" and not _MASK.search(name))
    return next((x for x in whole if x.ndim), None)


def _marked_by(name: str, named: Mapping[str, HostArray]) -> Mask | None:
    """Few names say which way a mask points, and it may be a loss's or the future's.

    So any other mask marks padding only where the input holds one and the same token.
    """
    mask = named[name]
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        return None
    others = (x for key, x in named.items() if not _MASK.search(key))
    tokens = next((x for x in others if x.shape[:2] == mask.shape), None)
    if tokens is None:
        return None
    if name.endswith("attention_mask"):
        return mask == 0
    if name.endswith(("key_padding_mask", "src_padding", "tgt_padding")):
        return mask == 1
    options = [x for x in (mask == 0, mask == 1) if len(np.unique(tokens[x], axis=0)) == 1]
    return options[0] if len(options) == 1 else None
