"""The inputs of a diff, and how each side takes them."""

import inspect
from collections.abc import Mapping, Sequence

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.captures import Capture
from triptych.verify.diff.sides import NAMES, Side
from triptych.verify.recording.runs import Inputs
from triptych.verify.user_models.arrays import is_float, to_numpy
from triptych.verify.user_models.subjects import Subject
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

# Of transformers' keywords, what each is to our models. A mask is the opposite of a padding.
_THEIR_KEYWORDS = {
    "input_ids": "{first}",
    "attention_mask": "{first}_padding",
    "token_type_ids": "src_types",
    "position_ids": "tgt_positions",
    "decoder_input_ids": "tgt",
    "decoder_attention_mask": "tgt_padding",
}


def given_inputs(args: tuple[object, ...], kwargs: Mapping[str, object] | None) -> Inputs:
    """The command hands over what it has read as one `Inputs`."""
    given = args[0] if args and isinstance(args[0], Inputs) else Inputs(args, kwargs or {})
    if kwargs is not None and not hasattr(kwargs, "keys"):
        raise InputError(f"kwargs must be a dict of inputs, not {type(kwargs).__name__}")
    inputs = given.map(_native_copy)
    for name, array in inputs.arrays().items():
        if array.dtype.kind in "OSUMm" or array.dtype.type is np.void:
            raise InputError(f"input {name} must hold numbers, not {array.dtype}")
    return inputs


def _native_copy(array: object) -> HostArray:
    host = to_numpy(array)
    return np.array(host, host.dtype if host.dtype.isnative else host.dtype.newbyteorder())


def inputs_of_captures(sides: Sequence[Side], given: Inputs) -> Inputs:
    """The inputs on which a capture was made, which any that are given must equal."""
    for side, name in zip(sides, NAMES, strict=True):
        if not isinstance(side, Capture):
            continue
        mine, theirs = side.inputs, given.arrays()
        if not given.args and not given.kwargs:
            if any("." in key for key in mine):
                raise InputError(f"{name} was captured on nested inputs, so pass them again")
            named = {key: x if x.ndim else x.item() for key, x in mine.items()}
            args = tuple(named.pop(key) for key in mine if key.isdigit())
            given = Inputs(args, named, loose=True)
        elif not side.is_dump:
            # One side may have taken by keyword what the other takes by position.
            others = [theirs[key] for key in (mine if set(mine) == set(theirs) else theirs)]
            if len(mine) != len(others) or not all(map(_are_equal, mine.values(), others)):
                raise InputError(
                    f"{name} was captured on other inputs: leave them out to use its own"
                )
    return given


def _are_equal(one: HostArray, other: HostArray) -> bool:
    dtype = np.float32 if is_float(one) else np.float64
    return np.array_equal(one.astype(dtype), other.astype(dtype), equal_nan=True)


def parameters_of(subject: Subject) -> Mapping[str, inspect.Parameter]:
    model = subject.model
    try:
        return inspect.signature(model.forward if hasattr(model, "forward") else model).parameters
    except (TypeError, ValueError):  # a built-in function may have no signature
        return inspect.signature(lambda *inputs: None).parameters


def own_config(subject: Subject) -> TransformerConfig | None:
    """Its config, if it is one of our three implementations."""
    config = getattr(subject.model, "config", None)
    is_ours = type(subject.model).__module__.startswith("impl_")
    return config if is_ours and isinstance(config, TransformerConfig) else None


def inputs_for(subject: Subject, inputs: Inputs) -> Inputs:
    config = own_config(subject)
    if inputs.loose:
        inputs = _fitted(subject, inputs, set(_THEIR_KEYWORDS) if config else set())
    if config:
        inputs = _as_ours(config, inputs)
    if subject.framework == "torch":  # which cannot index with the uint16 of most token files
        inputs = inputs.map(
            lambda x: x.astype(np.int64) if x.dtype.kind == "u" and x.itemsize > 1 else x
        )
    dtypes = {to_numpy(w.array).dtype for w in subject.weights().values() if w.trainable}
    if subject.framework != "torch" or len(dtypes) != 1:
        return inputs
    (dtype,) = dtypes

    def cast(array: HostArray) -> HostArray:
        """PyTorch does not promote, and NumPy makes float64 unless it is told otherwise."""
        if subject.kind == "torch":
            return array.astype(dtype) if is_float(array) else array
        is_too_wide = array.dtype == np.float64 and dtype != np.float64
        return array.astype(np.float32) if is_too_wide else array

    return inputs.map(cast)


def _fitted(subject: Subject, inputs: Inputs, understood: set[str]) -> Inputs:
    """An array whose name the model does not know takes the next parameter that is still free."""
    parameters = parameters_of(subject)
    args, kwargs = list(inputs.args), dict(inputs.kwargs)
    unknown = [name for name in kwargs if name not in parameters and name not in understood]
    for parameter in list(parameters.values())[len(args) :]:
        if parameter.kind == parameter.VAR_POSITIONAL:
            args += [kwargs.pop(name) for name in unknown]
            unknown = []
        elif parameter.kind == parameter.VAR_KEYWORD:
            unknown = []
        elif parameter.kind != parameter.KEYWORD_ONLY:
            if parameter.name in kwargs and (
                unknown or parameter.kind == parameter.POSITIONAL_ONLY
            ):
                args.append(kwargs.pop(parameter.name))
            elif unknown:
                args.append(kwargs.pop(unknown.pop(0)))
    if unknown:
        takes = ", ".join(parameters) or "nothing"
        raise InputError(f"a side that takes {takes} has no place for the input {unknown[0]!r}")
    return Inputs(tuple(args), kwargs)


def _as_ours(config: TransformerConfig, inputs: Inputs) -> Inputs:
    """Ids go to the model's stacks in order, and transformers' keywords are understood."""
    sides = ["src" if stack == "encoder" else "tgt" for stack in config.stacks]
    if len(inputs.args) > len(sides):
        raise InputError(
            f"a MODEL with {len(sides)} stack(s) takes {' and '.join(sides)} by position, and "
            f"there are {len(inputs.args)} inputs: pass the others by keyword"
        )
    kwargs = dict(zip(sides, inputs.args, strict=False))
    for name, value in inputs.kwargs.items():
        ours = _THEIR_KEYWORDS[name].format(first=sides[0]) if name in _THEIR_KEYWORDS else name
        kwargs[ours] = value == 0 if name.endswith("attention_mask") else value
    return Inputs((), kwargs)
