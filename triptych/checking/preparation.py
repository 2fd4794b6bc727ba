"""Getting a port into a state in which it can be compared, and noting what that took."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from triptych.checking import behaviour
from triptych.checking.lab import Lab
from triptych.checking.ladder import Ladder
from triptych.checking.port import Port, PortCrash, Trace
from triptych.checking.probes import TOLERANCE, Sizes
from triptych.checking.result import Cause, figure
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

# All different, so that mixed-up axes show. A port that has mixed them up may need them equal.
SIZES = (Sizes(5, 8, 7), Sizes(5, 7, 7), Sizes(7, 7, 7))


def first_call(
    port: Port, config: TransformerConfig, seed: int, echo: bool = True
) -> tuple[Ladder, Trace, InputError | None]:
    """A ladder of sizes that the port accepts, its first answer, and any failure on the way."""
    failure = None
    for sizes in SIZES:
        ladder = Ladder(config, sizes, port.constrain, seed=seed)
        try:
            return ladder, port(ladder.ordinary, echo=echo and failure is None), failure
        except InputError as error:
            failure = failure or error
            if isinstance(error, PortCrash) and isinstance(error.__cause__, SystemExit | KeyError):
                break
    assert failure is not None
    raise failure


@dataclass
class Preparation:
    """A lab whose port is steady, takes its rows apart and is not all NaN, as far as can be."""

    lab: Lab
    causes: list[Cause] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    comparable: bool = True


def prepare(port: Port, ladder: Ladder) -> Preparation:
    port, unsteady = behaviour.steadied(port, ladder.ordinary)
    prepared = Preparation(Lab(port, ladder), [unsteady] if unsteady else [])
    if not unsteady:
        prepared.ruled_out.append("randomness: two calls agree")
    finite = next(_finite_setups(port, ladder), None)
    if finite is None or (unsteady and behaviour.unsteadiness(port, ladder.ordinary) > TOLERANCE):
        return replace(prepared, comparable=False)
    port, ladder = finite
    probe = ladder.ordinary
    output = port(probe)["output"]

    softmax, evidence = behaviour.find_softmax(output, probe) or (None, "")
    if softmax:
        does = f"returns {'log-' * softmax.log}probabilities, not logits"
        does += "" if softmax.axis == 2 else f", and normalises them along axis {softmax.axis}"
        fix = "return the logits: cross_entropy takes its own softmax (NLLLoss needs log_softmax)"
        prepared.causes.append(Cause("softmax-output", does, evidence, fix))

    noise, evidence = behaviour.rounding(port, probe, output, softmax)
    if noise:
        fix = "keep weights and activations in float32, with autocast and TF32 off"
        prepared.causes.append(Cause("low-precision", "computes in low precision", evidence, fix))
    else:
        prepared.ruled_out.append("low precision: the output moves smoothly with the weights")

    moved = 0.0 if softmax and softmax.axis == 0 else behaviour.mixing(port, probe, output)
    if moved > 3 * max(TOLERANCE, noise):
        evidence = f"a row's output moves by {figure(moved)} when only the other rows change"
        fix = "check batch_first=True, each reshape that spans the batch axis, and how masks repeat"
        does = "lets the rows of a batch affect each other"
        prepared.causes.append(Cause("batch-mixing", does, evidence, fix, moved))
        port = replace(port, row_by_row=True)
        try:
            port(probe)
        except InputError:
            port = replace(port, row_by_row=False)
    else:
        prepared.ruled_out.append("batch mixing: a row does not depend on the others")
    return replace(prepared, lab=Lab(port, ladder, softmax, noise))


def _finite_setups(port: Port, ladder: Ladder) -> Iterator[tuple[Port, Ladder]]:
    """A wrong mask can leave a query without a key in every row, and its NaN then spreads."""

    def setups() -> Iterator[tuple[Port, Ladder]]:
        yield port, ladder
        if "torch" in sys.modules:
            from triptych.checking.torch_modes import WithoutNaN

            yield replace(port, torch_mode=WithoutNaN), ladder
        configs = [ladder.config]
        if port.follows_config and ladder.config.num_decoder_layers > 1:
            configs.append(ladder.config.replace(num_decoder_layers=1))
        for config in configs:
            for layout in ("mixed", "leading"):
                yield port, Ladder(config, ladder.sizes, port.constrain, layout, ladder.seed)

    for other_port, other_ladder in setups():
        try:
            output = other_port(other_ladder.ordinary)["output"]
        except InputError:
            continue
        if np.isfinite(output[other_ladder.ordinary.defined]).all(axis=1).sum() > 3:
            yield other_port, other_ladder
