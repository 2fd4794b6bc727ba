"""Getting a port into a state in which it can be compared, and noting what that took."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from triptych.verify.check import behaviour
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.isolation import ProbeSet
from triptych.verify.check.port import Port, Trace
from triptych.verify.check.probes import TOLERANCE
from triptych.verify.check.result import Cause
from triptych.verify.check.spelling import figure
from triptych.verify.user_models.crashes import Crash
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError


def first_call(
    port: Port, config: TransformerConfig, seed: int, echo: bool = True
) -> tuple[ProbeSet, Trace, InputError | None]:
    """Probes of sizes that the port accepts, its first answer, and any failure on the way."""
    failure = None
    for sizes in port.sizes:
        probes = ProbeSet(config, sizes, port.constrain, seed=seed)
        try:
            return probes, port(probes.ordinary, echo=echo and failure is None), failure
        except InputError as error:
            failure = failure or error
            if isinstance(error, Crash) and isinstance(error.__cause__, SystemExit | KeyError):
                break
    assert failure is not None
    raise failure


@dataclass
class Preparation:
    """A port that is steady, takes its rows apart and is not all NaN, as far as can be."""

    comparison: Comparison
    causes: list[Cause] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    comparable: bool = True


def prepare(port: Port, probes: ProbeSet) -> Preparation:
    port, unsteady = behaviour.steadied(port, probes.ordinary)
    prepared = Preparation(Comparison(port, probes), [unsteady] if unsteady else [])
    if not unsteady:
        prepared.ruled_out.append("randomness: two calls agree")
    finite = next(_finite_setups(port, probes), None)
    if finite is None or (unsteady and behaviour.unsteadiness(port, probes.ordinary) > TOLERANCE):
        return replace(prepared, comparable=False)
    port, probes = finite
    probe = probes.ordinary
    output = port.output(probe)

    softmax, evidence = behaviour.find_softmax(output, probe) or (None, "")
    if softmax:
        does = f"returns {'log-' * softmax.log}probabilities, not logits"
        does += "" if softmax.axis == 2 else f", and normalises them along axis {softmax.axis}"
        fix = "return the logits: cross_entropy takes its own softmax (NLLLoss needs log_softmax)"
        for_nll_loss = port.is_model and softmax == (True, 2)
        prepared.causes.append(
            Cause("softmax-output", does, evidence, fix, deliberate=for_nll_loss)
        )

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
    return replace(prepared, comparison=Comparison(port, probes, softmax, noise))


def _finite_setups(port: Port, probes: ProbeSet) -> Iterator[tuple[Port, ProbeSet]]:
    """A wrong mask can leave a query without a key in every row, and its NaN then spreads."""

    def setups() -> Iterator[tuple[Port, ProbeSet]]:
        yield port, probes
        if "torch" in sys.modules:
            from triptych.verify.check.torch_modes import WithoutNaN

            yield replace(port, mode=WithoutNaN), probes
        configs = [probes.config]
        if not port.is_model and probes.config.num_decoder_layers > 1:
            configs.append(probes.config.replace(num_decoder_layers=1))
        for config in configs:
            for layout in ("mixed", "leading"):
                yield port, ProbeSet(config, probes.sizes, port.constrain, layout, probes.seed)

    for other_port, other_probes in setups():
        try:
            output = other_port.output(other_probes.ordinary)
        except InputError:
            continue
        if np.isfinite(output[other_probes.ordinary.defined]).all(axis=1).sum() > 3:
            yield other_port, other_probes
