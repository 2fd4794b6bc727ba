"""Faults that show in how a port behaves, with no reference to compare it with.

Each is worked around where that can be done, so that the others can be seen.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import ml_dtypes
import numpy as np

from triptych.models.running.batches import Padding
from triptych.verify.agreement import relative_error
from triptych.verify.check.comparison import Comparison, Output, Softmax
from triptych.verify.check.isolation import ProbeSet
from triptych.verify.check.port import Port
from triptych.verify.check.probes import TOLERANCE, Probe
from triptych.verify.check.result import Cause
from triptych.verify.check.sites import Site
from triptych.verify.check.spelling import figure
from triptych_specs.errors import InputError

NUDGE = 1e-4  # of each weight: far below half precision's resolution, far above float32's
ROUGH = 5e-5
MOST_NUDGED = 100_000  # larger matrices are nudged in the first layer only, to spare memory


@dataclass(frozen=True)
class Behaviour:
    # Of the port made steady, taking its rows apart and not all NaN. None if that cannot be done.
    comparison: Comparison | None
    causes: tuple[Cause, ...] = ()
    ruled_out: tuple[str, ...] = ()


def observe(port: Port, probes: ProbeSet) -> Behaviour:
    port, unsteady = _steadied(port, probes.ordinary)
    ruled_out = [] if unsteady else ["randomness: two calls agree"]
    finite = next(_finite_setups(port, probes), None)
    if finite is None or (unsteady and _unsteadiness(port, probes.ordinary) > TOLERANCE):
        return Behaviour(None, (unsteady,) if unsteady else (), tuple(ruled_out))
    port, probes = finite
    softmax, normalised = _softmax(port, probes.ordinary)
    noise, rounded = rounding(port, probes.ordinary)
    if not rounded:
        ruled_out.append("low precision: the output moves smoothly with the weights")
    mixed = None if softmax and softmax.axis == 0 else _mixing(port, probes.ordinary, noise)
    if not mixed:
        ruled_out.append("batch mixing: a row does not depend on the others")
    elif _answer(apart := replace(port, row_by_row=True), probes.ordinary) is not None:
        port = apart
    causes = tuple(filter(None, [unsteady, normalised, rounded, mixed]))
    return Behaviour(Comparison(port, probes, softmax, noise), causes, tuple(ruled_out))


def change(one: Output, other: Output, where: Padding) -> float:
    """The error between two outputs at the chosen positions, where both are finite."""
    finite = np.isfinite(one) & np.isfinite(other)
    return relative_error(np.where(finite, one, 0)[where], np.where(finite, other, 0)[where])


def _answer(port: Port, probe: Probe) -> Output | None:
    try:
        return port.output(probe)
    except InputError:
        return None


def _unsteadiness(port: Port, probe: Probe) -> float:
    return change(port.output(probe), port.output(probe), probe.real)


def _steadied(port: Port, probe: Probe) -> tuple[Port, Cause | None]:
    """The port with its dropout switched off if that can be done, and the cause if it had any."""
    output, moved = port.output(probe), _unsteadiness(port, probe)
    remedies = {way: replace(port, mode=mode) for way, mode in port.ways_to_stop_dropout.items()}
    if not port.is_model:
        remedies["dropout=0 in the config"] = replace(port, no_dropout=True)
    if "torch" in sys.modules:
        from triptych.verify.user_models.torch_modes import WithoutDropout

        remedies["PyTorch's dropout disabled"] = replace(port, mode=WithoutDropout)
    fix = "call model.eval(), and pass training= or deterministic= on to every dropout"
    if port.is_model:  # whose copy is in evaluation mode already
        fix = (
            "eval() alone does not stop it: pass the mode on to every dropout, as training=, "
            "deterministic= or dropout_p=0"
        )
    twice = f"two calls with the same arguments differ by {figure(moved)}"
    for remedy, calm in remedies.items():
        answer = _answer(calm, probe)
        size = 0.0 if answer is None else change(output, answer, probe.real)
        if size > 100 * TOLERANCE and _unsteadiness(calm, probe) <= TOLERANCE:
            evidence = f"{twice}, and agree with {remedy}"
            if moved <= TOLERANCE:
                evidence = f"with {remedy}, its output moves by {figure(size)}"
            return calm, Cause("nondeterministic", "left dropout on", evidence, fix, size)
    if moved <= TOLERANCE:
        return port, None
    fix += "; load every weight, and keep no state between calls"
    does = "gives a different answer each time"
    return replace(port, repeatable=True), Cause("nondeterministic", does, twice, fix, moved)


def _finite_setups(port: Port, probes: ProbeSet) -> Iterator[tuple[Port, ProbeSet]]:
    """A wrong mask can leave a query without a key in every row, and its NaN then spreads."""

    def setups() -> Iterator[tuple[Port, ProbeSet]]:
        yield port, probes
        if "torch" in sys.modules:
            from triptych.verify.user_models.torch_modes import WithoutNaN

            yield replace(port, mode=WithoutNaN), probes
        configs = [probes.config]
        if not port.is_model and probes.config.num_decoder_layers > 1:
            configs.append(probes.config.replace(num_decoder_layers=1))
        for config in configs:
            for layout in ("mixed", "leading"):
                yield port, replace(probes, config=config, layout=layout)

    for other_port, other_probes in setups():
        output = _answer(other_port, probe := other_probes.ordinary)
        if output is not None and np.isfinite(output[probe.defined]).any(axis=1).sum() > 3:
            yield other_port, other_probes


def _softmax(port: Port, probe: Probe) -> tuple[Softmax, Cause] | tuple[None, None]:
    """Whether the output sums to 1 along an axis, itself or once exponentiated."""
    output = port.output(probe).astype(np.float64)
    for axis, log in product((2, 1, 0), (False, True)):
        if output.shape[axis] < 2 or (output > 0 if log else output < 0).any():
            continue
        sums = (np.exp(output) if log else output).sum(axis)
        sums = sums[probe.real] if axis == 2 else sums
        miss = np.abs(sums[np.isfinite(sums)] - 1)
        if miss.size and miss.max() < 0.03:
            what = "the exponentials of its output sum" if log else "its output sums"
            evidence = f"{what} to 1 along axis {axis}, within {figure(miss.max())}"
            does = f"returns {'log-' * log}probabilities, not logits"
            does += "" if axis == 2 else f", and normalises them along axis {axis}"
            fix = (
                "return the logits: cross_entropy takes its own softmax (NLLLoss needs log_softmax)"
            )
            for_nll_loss = port.is_model and log and axis == 2
            cause = Cause("softmax-output", does, evidence, fix, deliberate=for_nll_loss)
            return Softmax(log, axis), cause
    return None, None


def rounding(port: Port, probe: Probe) -> tuple[float, Cause | None]:
    """The error to expect from a port that rounds coarsely, and the cause. Else 0."""
    fix = "keep weights and activations in float32, with autocast and TF32 off"
    cause = partial(Cause, "low-precision", "computes in low precision", fix=fix)
    values = port.output(probe)[probe.real]
    values = values[np.isfinite(values)]
    for dtype, noise in ((ml_dtypes.bfloat16, 6e-2), (np.float16, 8e-3)):
        with np.errstate(all="ignore"):
            if np.unique(values).size > 16 and (values.astype(dtype) == values).all():
                return noise, cause(f"every value that it returns is exactly a {dtype.__name__}")

    def nudged(sign: int) -> Output:
        random, weights = np.random.default_rng(0), dict(probe.weights)
        for name, weight in probe.weights.items():
            if weight.size > MOST_NUDGED and Site(name).layer:
                continue
            # Gentle attention, so that no other fault can amplify float32's own rounding.
            gentle = 0.05 if name.endswith(("query.weight", "key.weight")) else 1
            steps = random.integers(-1, 2, weight.shape, dtype=np.int8) * np.float32(sign * NUDGE)
            weights[name] = weight * (1 + steps) * gentle
        return port.output(replace(probe, weights=port.constrain(weights)))

    middle, mean = nudged(0), (nudged(1) + nudged(-1)) / 2
    rough, rows = 2 * change(mean, middle, probe.real), np.arange(len(middle))[:, None]
    # Rounding shakes every row. A ReLU that crosses its kink shakes one.
    by_row = [2 * change(mean, middle, probe.real & (rows == row)) for row in rows]
    if not ROUGH < rough < 0.1 or np.median([x for x in by_row if x]) < ROUGH / 2:
        return 0.0, None
    evidence = (
        f"when the weights move by {figure(NUDGE)} of their size, its output jumps by "
        f"{figure(rough)} where float32 would move smoothly"
    )
    return float(np.clip(8 * rough, 3e-3, 6e-2)), cause(evidence)


def _mixing(port: Port, probe: Probe, noise: float) -> Cause | None:
    """Whether a row moves when the other rows' tokens and padding change."""
    output = port.output(probe)
    moved, rows = 0.0, np.arange(len(output))
    for row in {0, len(output) // 2, len(output) - 1}:
        order = np.where(rows == row, row, (rows + 2) % len(rows))
        others = replace(probe, ids={stack: ids[order] for stack, ids in probe.ids.items()})
        kept = probe.real & (rows == row)[:, None]
        moved = max(moved, change(port.output(others), output, kept))
    if moved <= 3 * max(TOLERANCE, noise):
        return None
    evidence = f"a row's output moves by {figure(moved)} when only the other rows change"
    fix = "check batch_first=True, each reshape that spans the batch axis, and how masks repeat"
    return Cause("batch-mixing", "lets the rows of a batch affect each other", evidence, fix, moved)
