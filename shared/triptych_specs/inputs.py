"""Checks on what a model is called with, so that all three refuse bad input in the same words.

Shapes and dtypes are always known. Values are not known while a compiler traces the call, so each
implementation supplies a `Peek` that returns them when it can.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Shaped

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.errors import InputError

Array = Any  # of any framework
Peek = Callable[[Array], Shaped[np.ndarray, "..."] | None]


_ARGUMENTS = ("src", "tgt", "src_padding", "tgt_padding", "src_types", "tgt_positions")


def check_call(config: TransformerConfig, src: Array, tgt: Array, *extras: Array) -> None:
    """Check that a call's arguments, in order, go to stacks that exist, with one batch size."""
    given = [name for name, x in zip(_ARGUMENTS, (src, tgt, *extras), strict=True) if x is not None]
    for name in given:
        _check_exists(config, "encoder" if name.startswith("src") else "decoder", name)
    if src is not None and tgt is not None:
        src_rows = _check_sequence(config, "src", src)
        tgt_rows = _check_sequence(config, "tgt", tgt)
        if src_rows != tgt_rows:
            raise InputError(f"batch sizes differ: src has {src_rows} rows and tgt has {tgt_rows}")
    for stack, name, ids in (("encoder", "src", src), ("decoder", "tgt", tgt)):
        if stack in config.stacks and ids is None:
            raise InputError(f"{name} is required, because the {stack} has layers")


def check_source(
    config: TransformerConfig, peek: Peek, src: Array, padding: Array, types: Array
) -> None:
    """Check the encoder's arguments."""
    _check_tokens(config, peek, "encoder", src, padding)
    if types is not None:
        _check_array("src_types", types, "integer", tuple(src.shape))
        if config.type_vocab_size:
            _check_range("src_types", peek(types), "type_vocab_size", config.type_vocab_size)
        else:
            raise InputError("src_types was given, but type_vocab_size is 0")


def check_target(
    config: TransformerConfig, peek: Peek, tgt: Array, padding: Array, positions: Array
) -> None:
    """Check the decoder's own arguments."""
    _check_tokens(config, peek, "decoder", tgt, padding)
    if positions is not None:
        _check_array("tgt_positions", positions, "integer", tuple(tgt.shape))
        _check_range("tgt_positions", peek(positions), "max_len", config.max_len)


def check_memory(config: TransformerConfig, tgt: Array, memory: Array, src_mask: Array) -> None:
    """Check what the decoder is given of the encoder's work."""
    if not config.has_encoder:
        if memory is not None or src_mask is not None:
            raise InputError("memory or src_mask was given, but this model has no encoder")
        return
    if memory is None or src_mask is None:
        raise InputError("memory and src_mask are required, because this model has an encoder")
    _check_array("memory", memory, "floating-point")
    batch, shape = tgt.shape[0], tuple(memory.shape)
    if len(shape) != 3 or shape[0] != batch or shape[1] == 0 or shape[2] != config.d_model:
        raise InputError(f"memory has shape {shape}, expected ({batch}, src_len, {config.d_model})")
    _check_array("src_mask", src_mask, "boolean", (batch, 1, 1, shape[1]))


def check_rank(name: str, ids: Array) -> None:
    """Check that token ids come as a batch."""
    if len(ids.shape) != 2:
        raise InputError(f"{name} has shape {tuple(ids.shape)}, expected 2 axes: (batch, length)")


def refuse_when_tuned(action: str) -> NoReturn:
    """A tuned model keeps its weights in a form that serves inference alone."""
    raise InputError(
        f"a tuned model cannot {action}: pass optimize=False to load, or use the Transformer that "
        "was given to optimize"
    )


def check_product_dtype(dtype: str | None) -> None:
    """Check the dtype that `optimize` is asked to multiply in."""
    if dtype not in (None, "bfloat16"):
        raise InputError(f"optimize takes dtype='bfloat16' or None, not {dtype!r}")


def check_tuned_alike(tuned_for: str | None, dtype: str | None) -> None:
    """Check that a model that is tuned already is not asked for other products."""
    check_product_dtype(dtype)
    if dtype not in (None, tuned_for):
        refuse_when_tuned(f"be tuned again for {dtype}")


def _check_exists(config: TransformerConfig, stack: Stack, name: str) -> None:
    if stack not in config.stacks:
        hint = ": call it as model(tgt=...)" if name == "src" else ""
        raise InputError(f"{name} was given, but this model has no {stack}{hint}")


def _check_tokens(
    config: TransformerConfig, peek: Peek, stack: Stack, ids: Array, padding: Array
) -> None:
    name = "src" if stack == "encoder" else "tgt"
    _check_exists(config, stack, name)
    _check_sequence(config, name, ids)
    _check_range(name, peek(ids), f"{name}_vocab_size", config.vocab_size(stack))
    if padding is not None:
        _check_array(f"{name}_padding", padding, "boolean", tuple(ids.shape))


def _check_sequence(config: TransformerConfig, name: str, ids: Array) -> int:
    """Returns the batch size."""
    _check_array(name, ids, "integer")
    check_rank(name, ids)
    batch, length = ids.shape
    if batch == 0 or length == 0:
        raise InputError(f"{name} is empty: its shape is {(batch, length)}, the least is (1, 1)")
    if length > config.max_len:
        raise InputError(f"{name} has length {length}, but max_len is {config.max_len}")
    return batch


_DTYPE_PREFIXES = {
    "integer": ("int", "uint"),
    "boolean": ("bool",),
    "floating-point": ("float", "bfloat"),
}


def _check_array(name: str, array: Array, kind: str, shape: tuple[int, ...] | None = None) -> None:
    if not hasattr(array, "shape"):
        raise InputError(f"{name} must be an array, not {type(array).__name__}")
    dtype = str(array.dtype).removeprefix("torch.")
    if not dtype.startswith(_DTYPE_PREFIXES[kind]):
        raise InputError(f"{name} must hold {kind} values, not {dtype}")
    if shape is not None and tuple(array.shape) != shape:
        raise InputError(f"{name} has shape {tuple(array.shape)}, expected {shape}")


def _check_range(
    name: str, values: Shaped[np.ndarray, "batch len"] | None, limit_name: str, limit: int
) -> None:
    if values is None:
        return
    outside = (values < 0) | (values >= limit)
    if outside.any():
        row, column = np.argwhere(outside)[0]
        raise InputError(
            f"{name}[{row}, {column}] is {values[row, column]}, outside 0 to {limit - 1} "
            f"({limit_name} is {limit})"
        )
