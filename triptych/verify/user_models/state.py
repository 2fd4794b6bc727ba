"""Undoing what a call leaves behind: random numbers drawn, running statistics, cached tables."""

import contextlib
import copy
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from triptych.verify.user_models.arrays import Array, is_a

if TYPE_CHECKING:
    from flax import nnx
    from torch import nn

# Their code runs under settings that belong to the whole process: random generators, standard
# output, the frameworks' switches and the recorders' patches. So threads take turns.
PROCESS_LOCK = threading.RLock()


@contextlib.contextmanager
def same_randomness() -> Iterator[None]:
    """Put the global random generators back on exit, so that the next call draws the same."""
    torch, mlx = sys.modules.get("torch"), sys.modules.get("mlx.core")
    with PROCESS_LOCK, contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch:
            undo.enter_context(torch.random.fork_rng(devices=[]))
        if mlx:  # whose state is the two halves of a seed
            high, low = mlx.random.state[0].tolist()
            undo.callback(mlx.random.seed, high << 32 | low)
        yield


@contextlib.contextmanager
def unchanged(objects: Iterable[Any]) -> Iterator[None]:
    """On exit, the modules and random generators among `objects` are as they were."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(same_randomness())
        for value in objects:
            if is_a(value, "torch.nn", "Module"):
                _keep_torch_module(value, undo)
            elif is_a(value, "flax.nnx", "Module"):
                undo.callback(_refill, vars(value), dict(vars(value)))
            elif is_a(value, "mlx.nn", "Module"):
                for held in (value, vars(value)):
                    undo.callback(_refill, held, dict(held))
            elif is_a(value, "mlx.core", "array"):
                undo.callback(value.__setitem__, ..., copy.copy(value))
            elif is_a(value, "flax.nnx", "Variable"):
                undo.callback(_put_back, value, value.get_raw_value())
            elif is_a(value, "torch", "Generator") or isinstance(value, np.random.RandomState):
                undo.callback(value.set_state, value.get_state())
            elif isinstance(value, np.random.Generator):
                undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        yield


def is_lazy(module: object) -> bool:
    """Whether a PyTorch module has yet to learn its shapes from a first call."""
    return hasattr(module, "_initialize_hook")


def _keep_torch_module(module: "nn.Module", undo: contextlib.ExitStack) -> None:
    if is_lazy(module):  # its first call changes its class, which cannot be undone
        return
    for held in (vars(module), module._buffers):
        undo.callback(_refill, held, dict(held))
    for buffer in module.buffers(recurse=False):
        if not buffer.is_meta:
            undo.callback(_rewrite, buffer, buffer.detach().clone())


def _refill(held: dict[str, Array], entries: dict[str, Array]) -> None:
    held.clear()
    held |= entries  # MLX gives `update` another meaning


def _rewrite(buffer: Array, saved: Array) -> None:
    if not buffer.equal(saved):
        buffer.data.copy_(saved)


def _put_back(variable: "nnx.Variable[object]", saved: object) -> None:
    if variable.get_raw_value() is not saved:
        variable.set_raw_value(saved)
