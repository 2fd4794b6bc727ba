"""Somebody else's code, called so that nothing it does can corrupt the check."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float

from triptych.models.running.batches import Ids
from triptych.verify.check import probes
from triptych.verify.check.probes import VOCABULARY_ROWS, Output, Probe, Sizes, full_size, per_token
from triptych.verify.check.spelling import named_values, set_options
from triptych.verify.user_models.arrays import is_float, to_numpy
from triptych.verify.user_models.crashes import Crash, their_code
from triptych.verify.user_models.state import same_randomness
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weights

Forward = Callable[[TransformerConfig, Weights, Ids | None, Ids | None], object]
Trace = dict[str, Float[np.ndarray, "..."]]
Mode = Callable[[], contextlib.AbstractContextManager[object]]

# All different, so that mixed-up axes show. A port that has mixed them up may need them equal.
SIZES = (Sizes(5, 8, 7), Sizes(5, 7, 7), Sizes(7, 7, 7))


def as_numpy(value: object, what: str) -> Float[np.ndarray, "..."]:
    """Any framework's array, in at least single precision."""
    if not hasattr(value, "shape"):
        raise InputError(f"{what} must be an array, not {type(value).__name__}")
    array = to_numpy(value)
    if not is_float(array):
        raise InputError(f"{what} must hold floating-point values, not {array.dtype}")
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def check_shape(what: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise InputError(f"{what} has shape {actual}, expected {expected}")


@dataclass(frozen=True)
class Port:
    """A forward function, and the measures that keep one of its faults from hiding the rest."""

    forward: Forward
    # A built model reads no config, and may have designs of its own in all but the `meant` fields.
    is_model: bool = False
    meant: frozenset[str] = frozenset()
    constrain: Callable[[Weights], Weights] = dict  # to the weights that the port can hold
    sizes: tuple[Sizes, ...] = SIZES
    ways_to_stop_dropout: Mapping[str, Mode] = field(default_factory=dict)

    no_dropout: bool = False
    row_by_row: bool = False
    repeatable: bool = False
    mode: Mode = contextlib.nullcontext

    @property
    def name(self) -> str:
        return "your model" if self.is_model else "the port"

    def output(self, probe: Probe) -> Output:
        return self(probe)["output"]

    def __call__(self, probe: Probe, echo: bool = False) -> Trace:
        if self.row_by_row:
            whole, rows = replace(self, row_by_row=False), range(len(probe.real))
            ids = [{stack: ids[[row]] for stack, ids in probe.ids.items()} for row in rows]
            return {"output": np.concatenate([whole.output(replace(probe, ids=x)) for x in ids])}
        config = probe.config.replace(dropout=0.0) if self.no_dropout else probe.config.replace()
        # A function gets copies, since it may write to its arguments.
        weights = probe.weights if self.is_model else full_size(config, probe.weights)
        src, tgt = (probe.ids[s].copy() if s in probe.ids else None for s in ("encoder", "decoder"))
        randomness = same_randomness() if self.repeatable else contextlib.nullcontext()
        try:
            with randomness, their_code(self.name, echo), self.mode():
                result = self.forward(config, weights, src, tgt)
        except Crash as crash:
            crash.args = (crash.args[0] + _weight_hint(crash.__cause__, config),)
            raise
        steps = result if isinstance(result, Mapping) else {"output": result}
        if "output" not in steps:
            near = did_you_mean("output", map(str, steps)).replace("did you mean", "is it")
            raise InputError(f"the port returned a dict without 'output'{near}")
        trace = {str(name): as_numpy(x, f"{self.name}'s {name}") for name, x in steps.items()}
        shape = probes.output_shape(config, *probe.real.shape)
        check_shape(f"{self.name}'s output", trace["output"].shape, shape)
        trace["output"] = per_token(trace["output"], probe)
        if config.predicts_tokens and (probe.long or not probe.whole):  # to spare memory
            trace["output"] = trace["output"][..., :VOCABULARY_ROWS]
        return {name: np.array(value) for name, value in trace.items()}


def _weight_hint(error: BaseException | None, config: TransformerConfig) -> str:
    """Help for a port that asked for a weight that this config does not have."""
    name = error.args[0] if isinstance(error, KeyError) and error.args else None
    if not isinstance(name, str) or name in weight_shapes(config):
        return ""
    for option in TransformerConfig.model_fields:
        for value in named_values(option):
            with contextlib.suppress(InputError):
                if name in weight_shapes(config.replace(**{option: value})):
                    return f" (that weight exists with {set_options({option: value})})"
    return did_you_mean(name, weight_shapes(config))
