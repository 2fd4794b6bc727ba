"""Finding a way to run a model from token ids to logits or states."""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from jaxtyping import Float

from triptych.models.running.batches import Ids
from triptych.verify.check.modules.flow import Flow, Tensor, read_flow
from triptych.verify.check.modules.hints import Hints
from triptych.verify.check.port import SIZES, as_numpy
from triptych.verify.check.probes import Sizes
from triptych.verify.recording.runs import Inputs, plainly, run_recorded
from triptych.verify.recording.tape import TapeFull
from triptych.verify.user_models.arrays import Array
from triptych.verify.user_models.crashes import their_code
from triptych.verify.user_models.modules import Module
from triptych.verify.user_models.state import same_randomness
from triptych.verify.user_models.subjects import Call, Model
from triptych_specs.config import Stack
from triptych_specs.errors import InputError

BOTH: tuple[Stack, ...] = ("encoder", "decoder")
CALL_ADVICE = "say how to run it: call=lambda model, src, tgt: ..."
LONGEST_FIXED = 1024  # tokens, of a model that runs at one length only
MOST_ROWS = 64  # of one that runs at one batch size only

# The arguments by which models are told that they are not training.
_SWITCHES = {
    **dict.fromkeys(("train", "training", "is_training", "enable_dropout"), False),
    **dict.fromkeys(("deterministic", "inference"), True),
}
_SEGMENTS = re.compile("^segs?$|seg_id|segment|token_type|type_id")
_LABELS = ("targets", "labels", "target", "y")


@dataclass(frozen=True)
class Caller:
    """A way of calling that works."""

    model: Module
    call: Call  # returns one (batch, len, width) array
    sides: tuple[Stack, ...]  # the arguments that it needs
    sizes: Sizes
    fixed_rows: bool = False
    max_len: int | None = None  # if it does not run at our usual lengths
    fixed_length: str | None = None  # how it fails at another length
    unfilled_masks: tuple[str, ...] = ()  # arguments of the model's that our own call leaves out
    spelled: str = ""  # our own call, as a user would write it
    fused: bool = False  # whether stock layers may swap their Python code for a fused kernel

    def __call__(self, src: Ids | None, tgt: Ids | None) -> Array:
        if not self.fixed_rows:
            return self._run(src, tgt)
        count, rows = len(tgt if src is None else src), self.sizes.rows  # type: ignore[arg-type]
        chunks = np.resize(np.arange(count), (-(-count // rows), rows))
        outputs = (
            self._run(*(None if x is None else x[chunk] for x in (src, tgt))) for chunk in chunks
        )
        return np.concatenate([as_numpy(output, "your model's output") for output in outputs])[
            :count
        ]

    def output(self, src: Ids | None, tgt: Ids | None) -> Float[np.ndarray, "batch len width"]:
        """With the same random numbers at every call."""
        with same_randomness(), their_code("your model"):
            return as_numpy(self(src, tgt), "your model's output").copy()

    def example(self) -> tuple[Ids | None, Ids | None]:
        """Ids 1 and 2, which any vocabulary has."""
        random, (rows, *lengths) = np.random.default_rng(0), self.sizes
        src, tgt = (random.integers(1, 3, (rows, n)) for n in lengths)
        return src if "encoder" in self.sides else None, tgt if "decoder" in self.sides else None

    def mixes_rows(self) -> bool:
        """Whether the second row's output moves when the first row's ids change."""
        outputs = []
        for shift in (0, 1):
            sides = self.example()
            for ids in (ids for ids in sides if ids is not None):
                ids[0] = 1 + shift
            outputs.append(self.output(*sides)[1:2])
        return not np.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-5, equal_nan=True)

    def flow(self) -> Flow:
        model, ids = self.model, self.example()
        with their_code("your model"), plainly(model):
            model.require_own_parameters(self.call, *ids)
            try:
                with model.unchanged():
                    run = run_recorded(model, Inputs(ids, {}), call=self.call)
            except TapeFull as error:
                raise InputError(f"it cannot be followed: {error}") from None
        tensors = {path: Tensor(path, tuple(x.shape)) for path, x in model.parameters.items()}
        return read_flow(run, self.sides, tensors, moves=model.framework == "jax")

    def _run(self, src: Ids | None, tgt: Ids | None) -> Array:
        with contextlib.nullcontext() if self.fused else plainly(self.model):
            return self.model.run_rewritten(self.call, src, tgt)


def find_caller(model: Module, call: Call | None, hints: Hints) -> Caller:
    """The first way that works. If none does, the likeliest one's failure is raised."""
    ways = list(_given_ways(model, call) if call else _default_ways(model, hints))
    failures: list[InputError] = []

    def works(caller: Caller) -> bool:
        try:
            with their_code("your model"):
                caller(*caller.example())
        except InputError as failure:
            failures.append(failure)
            return False
        return True

    for caller in (replace(way, sizes=sizes) for sizes in SIZES for way in ways):
        if works(caller):
            return caller
    if shapeless := [x.__cause__ for x in failures if isinstance(x.__cause__, _WrongShape)]:
        raise InputError(*shapeless[0].args)
    how = (
        f"rows of {SIZES[0].src_len} and of {SIZES[0].tgt_len} tokens were tried, and {failures[0]}"
    )
    lengths = dict.fromkeys([*range(SIZES[0].tgt_len - 1, 1, -1), *hints.sizes, *range(8, 17)])
    for length, way in product((n for n in lengths if 1 < n <= LONGEST_FIXED), ways):
        if works(caller := replace(way, sizes=Sizes(5, length, length))):
            is_limit = length > 2 and works(replace(way, sizes=Sizes(5, length - 1, length - 1)))
            return replace(caller, max_len=length, fixed_length=None if is_limit else how)
    # A cache that was allocated beforehand may fix the number of rows.
    for rows, way in product((n for n in sorted({1, *hints.sizes}) if 0 < n <= MOST_ROWS), ways):
        if works(caller := replace(way, sizes=SIZES[0]._replace(rows=rows), fixed_rows=True)):
            return caller
    sizes = f"on {SIZES[0].rows} rows of {SIZES[0].src_len} and of {SIZES[0].tgt_len} tokens"
    failures[0].args = (f"{failures[0]} ({sizes}{f'; {CALL_ADVICE}' * (call is None)})",)
    raise failures[0]


def with_length_first(caller: Caller) -> Caller:
    """For a model that takes (len, batch) ids."""
    inner = caller.call

    def call(model: Model, src: Array, tgt: Array) -> Array:
        return inner(model, *(None if x is None else x.T for x in (src, tgt))).swapaxes(0, 1)

    return replace(caller, call=call)


def _given_ways(model: Module, call: Call) -> Iterator[Caller]:
    shaped = _shaped(model.redirected(call))
    return (Caller(model, shaped, sides, SIZES[0]) for sides in (BOTH, BOTH[:1], BOTH[1:]))


def _default_ways(model: Module, hints: Hints) -> Iterator[Caller]:
    """`model(ids)` or `model(src, tgt)`, with what else the signature asks for."""
    forward = model.model.forward if model.kind == "torch" else model.model.__call__
    parameters = inspect.signature(forward).parameters
    # A flag such as has_mask=True is no mask.
    masks = [n for n, x in parameters.items() if "mask" in n and x.default in (None, x.empty)]
    needed = [n for n in masks if parameters[n].default is not None and n != "attention_mask"]
    if needed:
        raise InputError(f"your model needs {needed[0]}, which only you can build: {CALL_ADVICE}")
    extras: dict[str, object] = {name: x for name, x in _SWITCHES.items() if name in parameters}
    if "key" in parameters and model.kind == "equinox":
        extras["key"] = sys.modules["jax"].random.PRNGKey(0)
    segments = [n for n, x in parameters.items() if _SEGMENTS.search(n) and x.default is x.empty]
    pad_id = next(iter(hints.numbers("pad_token_id")), 0)

    def way(second: str | None, sides: tuple[Stack, ...], by_row: bool = False) -> Caller:
        def call(model: Model, src: Array, tgt: Array) -> Array:
            named = extras | dict.fromkeys(segments, src * 0)
            if "attention_mask" in masks:
                named["attention_mask"] = src != pad_id
            if second:
                return model(src, **{second: tgt if tgt is not None else src}, **named)
            return model(*(ids for ids in (src, tgt) if ids is not None), **named)

        def each_row(model: Model, src: Array, tgt: Array) -> Array:
            return sys.modules["jax"].vmap(lambda src, tgt: call(model, src, tgt))(src, tgt)

        unfilled = () if "attention_mask" in masks else tuple(masks)
        arguments = f"src, {second}=..." if second else "src, tgt" if sides == BOTH else "ids"
        shaped = _shaped(each_row if by_row else call)
        return Caller(
            model, shaped, sides, SIZES[0], unfilled_masks=unfilled, spelled=f"model({arguments})"
        )

    for by_row in (True, False) if model.kind == "equinox" else (False,):
        if "decoder_input_ids" in parameters:
            yield way("decoder_input_ids", BOTH, by_row)
        elif _takes_two_inputs(
            [x for name, x in parameters.items() if name not in (*extras, *masks, *segments)]
        ):
            yield way(None, BOTH, by_row)
        yield way(None, BOTH[:1], by_row)
        # Without labels, some language models return the last position only.
        yield from (way(name, BOTH[:1], by_row) for name in _LABELS if name in parameters)


def _takes_two_inputs(parameters: list[inspect.Parameter]) -> bool:
    """A second parameter with a default is labels or the like, unless it is named as a target."""
    if len(parameters) < 2:
        return bool(parameters) and parameters[0].kind == parameters[0].VAR_POSITIONAL
    second = parameters[1]
    is_required = second.default is second.empty and second.kind == second.POSITIONAL_OR_KEYWORD
    return is_required or second.name.startswith(("tgt", "trg", "dec"))


class _WrongShape(InputError):
    """The model ran, but what came back is of no use."""


def _shaped(call: Call) -> Call:
    def shaped(model: Model, src: Array, tgt: Array) -> Array:
        output = _first_array(call(model, src, tgt))
        shape, given = tuple(output.shape), [tuple(x.shape) for x in (tgt, src) if x is not None]
        for rows, length in given:
            if len(shape) == 3 and shape[:2] == (rows, length):
                return output
            if len(shape) == 2 and shape[0] == rows * length:  # flattened for a loss
                return output.reshape(rows, length, -1)
        rows, length = given[0]
        if shape[:-1] in ((rows,), (rows, 1)):
            raise _WrongShape(
                f"only one position came back: your model returned shape {shape} for {rows} rows "
                f"of {length} tokens. Have `call` return every position, for example by passing "
                "targets, by setting model.training = True, or by stopping before any pooling"
            )
        raise _WrongShape(
            f"your model returned shape {shape} for ids of shape {(rows, length)}: have `call` "
            "return (batch, len, width) logits or states"
        )

    return shaped


def _first_array(result: Array) -> Array:
    """The logits or states, out of a tuple such as (logits, loss) or a Hugging Face output."""
    if isinstance(result, Mapping):
        keys = [key for key in ("output", "logits", "last_hidden_state") if key in result]
        result = result[keys[0]] if keys else result
    elif isinstance(result, tuple | list):
        arrays = (item for item in result if len(getattr(item, "shape", ())) in (2, 3))
        result = next(arrays, result)
    if not hasattr(result, "shape"):
        raise _WrongShape(f"`call` must return the logits or states, not a {type(result).__name__}")
    return result
