"""Somebody else's code, called so that nothing it does can corrupt the check."""

import contextlib
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from jaxtyping import Float

from triptych.checking.probes import Probe
from triptych.output.terminal import printable
from triptych.running.backends import get_backend
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weights

Forward = Callable[[TransformerConfig, Weights, Any, Any], Any]
Trace = dict[str, Float[np.ndarray, "..."]]


class PortCrash(InputError):
    """The port raised or exited. Its exception is this one's `__cause__`."""

    def their_traceback(self) -> str:
        error = self.__cause__
        assert error is not None
        report = traceback.TracebackException.from_exception(error)
        ours = (str(Path(__file__).parent), contextlib.__file__, "<frozen importlib")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        return "\n".join(map(printable, "".join(report.format()).split("\n")))


@cache
def _null_descriptor() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def _sink() -> TextIO:
    """A real file that leads nowhere. A port may keep it, reconfigure it or close it."""
    return open(_null_descriptor(), "w", encoding="utf-8", closefd=False)


@contextlib.contextmanager
def their_code(what: str, echo: bool = False) -> Iterator[None]:
    """Turn any failure into `PortCrash`. What is printed is dropped, or sent to standard error."""
    try:
        with contextlib.redirect_stdout(sys.stderr if echo else _sink()), np.errstate():
            yield
    except PortCrash:
        raise
    except SystemExit as error:
        raise PortCrash(f"{what} called exit({error.code!r})") from error
    except Exception as error:
        message = str(error).partition("\n")[0]
        raise PortCrash(f"{what} raised {type(error).__name__}: {message}") from error


@contextlib.contextmanager
def same_randomness() -> Iterator[None]:
    """Put the global random generators back on exit, so that the next call draws the same."""
    python, numpy = random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    try:
        with torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def as_numpy(value: Any, name: str) -> Float[np.ndarray, "..."]:
    """A copy of any framework's array."""
    if not hasattr(value, "shape"):
        raise InputError(f"the port's {name} must be an array, not {type(value).__name__}")
    is_torch = hasattr(value, "requires_grad")
    array = np.array(get_backend("torch" if is_torch else "numpy").numpy(value))
    if "float" not in str(array.dtype):
        raise InputError(f"the port's {name} must hold floating-point values, not {array.dtype}")
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def check_shape(name: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise InputError(f"the port's {name} has shape {actual}, expected {expected}")


@dataclass(frozen=True)
class Port:
    """A forward function, and the measures that keep one of its faults from hiding the rest."""

    forward: Forward
    follows_config: bool = True  # False for a model that is already built
    constrain: Callable[[Weights], Weights] = dict  # to the weights that the port can hold
    no_dropout: bool = False
    row_by_row: bool = False
    repeatable: bool = False
    torch_mode: Callable[[], Any] = contextlib.nullcontext

    def __call__(self, probe: Probe, echo: bool = False) -> Trace:
        if self.row_by_row:
            whole, rows = replace(self, row_by_row=False), range(len(probe.real))
            ids = [{stack: ids[[row]] for stack, ids in probe.ids.items()} for row in rows]
            outputs = [whole(replace(probe, ids=one))["output"] for one in ids]
            return {"output": np.concatenate(outputs)}
        config = probe.config.replace(dropout=0.0) if self.no_dropout else probe.config.replace()
        weights = probe.weights
        if self.follows_config:  # it may write to its arguments
            weights = {name: np.array(weight, order="C") for name, weight in weights.items()}
        src, tgt = (probe.ids[s].copy() if s in probe.ids else None for s in ("encoder", "decoder"))
        randomness = same_randomness() if self.repeatable else contextlib.nullcontext()
        try:
            with randomness, their_code("the port", echo), self.torch_mode():
                result = self.forward(config, weights, src, tgt)
        except PortCrash as crash:
            crash.args = (crash.args[0] + _weight_hint(crash.__cause__, config),)
            raise
        steps = result if isinstance(result, Mapping) else {"output": result}
        if "output" not in steps:
            near = did_you_mean("output", map(str, steps)).replace("did you mean", "is it")
            raise InputError(f"the port returned a dict without 'output'{near}")
        trace = {str(name): as_numpy(value, str(name)) for name, value in steps.items()}
        width = config.vocab_size("decoder") if config.has_decoder else config.d_model
        check_shape("output", trace["output"].shape, (*probe.real.shape, width))
        return trace


_MORE_WEIGHTS: dict[str, Any] = {
    "final_norm": True,
    "embedding_norm": True,
    "positions": "learned",
    "attention_bias": True,
    "feed_forward_bias": True,
    "output_bias": True,
    "tie_embeddings": "none",
}


def _weight_hint(error: BaseException | None, config: TransformerConfig) -> str:
    """Help for a port that asked for a weight that this config does not have."""
    name = error.args[0] if isinstance(error, KeyError) and error.args else None
    if not isinstance(name, str) or name in weight_shapes(config):
        return ""
    for field, value in _MORE_WEIGHTS.items():
        if name in weight_shapes(config.replace(**{field: value})):
            return f" (that weight exists with --set {field}={str(value).lower()})"
    return did_you_mean(name, weight_shapes(config))
