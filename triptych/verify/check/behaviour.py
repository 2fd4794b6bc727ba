"""Faults that show in how a port behaves, with no reference to compare it with."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from triptych.system.terminal import Progress
from triptych.verify.agreement import relative_error
from triptych.verify.check.comparison import Comparison, Output, Softmax
from triptych.verify.check.faults.fault import Variant
from triptych.verify.check.forward import Run
from triptych.verify.check.port import Port
from triptych.verify.check.probes import TOLERANCE, Probe, neutral, plain_ids
from triptych.verify.check.result import Cause
from triptych.verify.check.sites import Site
from triptych.verify.check.sizes import UsualBatch
from triptych.verify.check.spelling import figure
from triptych_specs.errors import InputError, first_few

NUDGE = 1e-4  # of each weight: far below half precision's resolution, far above float32's
ROUGH = 5e-5
MOST_NUDGED = 100_000  # larger matrices are nudged in the first layer only, to spare memory


def change(one: Output, other: Output, where: np.ndarray) -> float:
    """The relative difference at the chosen positions, where both outputs are finite."""
    where = where & np.isfinite(one).all(axis=2) & np.isfinite(other).all(axis=2)
    return relative_error(one[where], other[where])


def unsteadiness(port: Port, probe: Probe) -> float:
    return change(port.output(probe), port.output(probe), probe.real)


def steadied(port: Port, probe: Probe) -> tuple[Port, Cause | None]:
    """The port with its dropout switched off if that can be done, and the cause if it had any."""
    output, moved = port.output(probe), unsteadiness(port, probe)
    remedies = {way: replace(port, mode=mode) for way, mode in port.ways_to_stop_dropout.items()}
    if not port.is_model:
        remedies["dropout=0 in the config"] = replace(port, no_dropout=True)
    if "torch" in sys.modules:
        from triptych.verify.check.torch_modes import WithoutDropout

        remedies["PyTorch's dropout disabled"] = replace(port, mode=WithoutDropout)
    fix = "call model.eval(), and pass training= or deterministic= on to every dropout"
    if port.is_model:  # whose copy is in evaluation mode already
        fix = (
            "eval() alone does not stop it: pass the mode on to every dropout, as training=, "
            "deterministic= or dropout_p=0"
        )
    twice = f"two calls with the same arguments differ by {figure(moved)}"
    for remedy, calm in remedies.items():
        try:
            size = change(output, calm.output(probe), probe.real)
        except InputError:
            continue
        if size > 100 * TOLERANCE and unsteadiness(calm, probe) <= TOLERANCE:
            evidence = f"{twice}, and agree with {remedy}"
            if moved <= TOLERANCE:
                evidence = f"with {remedy}, its output moves by {figure(size)}"
            return calm, Cause("nondeterministic", "left dropout on", evidence, fix, size)
    if moved <= TOLERANCE:
        return port, None
    fix += "; load every weight, and keep no state between calls"
    does = "gives a different answer each time"
    return replace(port, repeatable=True), Cause("nondeterministic", does, twice, fix, moved)


def find_softmax(output: Output, probe: Probe) -> tuple[Softmax, str] | None:
    """Whether the output sums to 1 along an axis, itself or once exponentiated."""
    output = output.astype(np.float64)
    for axis in (2, 1, 0):
        for log in (False, True):
            if output.shape[axis] < 2 or (output > 0 if log else output < 0).any():
                continue
            sums = (np.exp(output) if log else output).sum(axis)
            sums = sums[probe.real] if axis == 2 else sums
            miss = np.abs(sums[np.isfinite(sums)] - 1)
            if miss.size and miss.max() < 0.03:
                what = "the exponentials of its output sum" if log else "its output sums"
                return Softmax(
                    log, axis
                ), f"{what} to 1 along axis {axis}, within {figure(miss.max())}"
    return None


def rounding(
    port: Port, probe: Probe, output: Output, softmax: Softmax | None
) -> tuple[float, str]:
    """The error to expect from a port that rounds coarsely, and the evidence. Else 0."""
    values = output[probe.real]
    values = values[np.isfinite(values)]
    for dtype, noise in ((ml_dtypes.bfloat16, 6e-2), (np.float16, 8e-3)):
        with np.errstate(all="ignore"):
            if np.unique(values).size > 16 and (values.astype(dtype) == values).all():
                return noise, f"every value that it returns is exactly a {dtype.__name__}"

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
    rough, rows = 2 * change(mean, middle, probe.real), np.arange(len(output))[:, None]
    # Rounding shakes every row. A ReLU that crosses its kink shakes one.
    by_row = [2 * change(mean, middle, probe.real & (rows == row)) for row in rows]
    if not ROUGH < rough < 0.1 or np.median([x for x in by_row if x]) < ROUGH / 2:
        return 0.0, ""
    evidence = (
        f"when the weights move by {figure(NUDGE)} of their size, its output jumps by "
        f"{figure(rough)} where float32 would move smoothly"
    )
    return float(np.clip(8 * rough, 3e-3, 6e-2)), evidence


def mixing(port: Port, probe: Probe, output: Output) -> float:
    """How far a row moves when the other rows' tokens and padding change."""
    moved, rows = 0.0, np.arange(len(output))
    for row in {0, len(output) // 2, len(output) - 1}:
        order = np.where(rows == row, row, (rows + 2) % len(rows))
        others = replace(probe, ids={stack: ids[order] for stack, ids in probe.ids.items()})
        kept = probe.real & (rows == row)[:, None]
        moved = max(moved, change(port.output(others), output, kept))
    return moved


def leaks(comparison: Comparison, variant: Variant) -> Iterator[Cause]:
    """What the port lets through that the variant does not, where only a mask can be to blame."""
    probe, config = comparison.probes.ordinary, comparison.config
    if config.has_decoder:
        ids, tokens = probe.ids["decoder"].copy(), plain_ids(config, "decoder")
        ids[0, -1] = tokens[0] if ids[0, -1] != tokens[0] else tokens[-1]
        earlier = np.zeros_like(probe.real)
        earlier[0, :-1] = True
        later = replace(probe, ids=probe.ids | {"decoder": ids})
        moved = _moves_only_port(comparison, variant, later, earlier)
        silenced = {
            n: neutral(n, w) for n, w in probe.weights.items() if "self_attention.value" in n
        }
        before, after = (replace(p, weights=probe.weights | silenced) for p in (probe, later))
        if moved and not change(
            comparison.port.output(before), comparison.port.output(after), earlier
        ):
            evidence = (
                f"changing the last target token moves earlier positions by {figure(moved)}, "
                "and not at all with self-attention switched off"
            )
            does = "lets a later token reach an earlier one through self-attention"
            yield Cause("future-mask", does, evidence, "hide key k from query q where k > q", moved)
    unpadded = replace(probe, ids=comparison.probes.tokens("none"))
    if not comparison.usable(unpadded) or not comparison.confirms(variant, unpadded):
        return
    for stack in config.stacks:
        padded = replace(probe, ids=unpadded.ids | {stack: probe.ids[stack]})
        if (
            probe.padding(stack).any()
            and comparison.usable(padded)
            and not comparison.confirms(variant, padded)
        ):
            near, far = (figure(comparison.error(variant, x)) for x in (unpadded, padded))
            evidence = f"it matches the reference to {near} without padding, and to {far} with it"
            does = f"treats the {stack}'s padding in some other way"
            fix = "hide exactly the keys whose id is the pad id"
            yield Cause(
                "padding-mask", does, evidence, fix, comparison.error(variant, padded), (stack,)
            )


def _moves_only_port(
    comparison: Comparison, variant: Variant, other: Probe, where: np.ndarray
) -> float:
    theirs, ours = _movements(comparison, variant, other, where)
    return theirs if theirs > 3 * max(TOLERANCE, comparison.noise) and ours < TOLERANCE else 0.0


def _movements(
    comparison: Comparison, variant: Variant, other: Probe, where: np.ndarray
) -> tuple[float, float]:
    """How far the port and the variant move when the ordinary probe becomes `other`."""
    before = comparison.output(comparison.probes.ordinary)
    assert before is not None
    ours = (Run(variant, probe).output() for probe in (other, comparison.probes.ordinary))
    return change(comparison.port.output(other), before, where), change(
        next(ours), next(ours), where
    )


def unused(
    comparison: Comparison,
    variant: Variant,
    names: Sequence[str],
    usual: UsualBatch,
    progress: Progress,
) -> Iterator[Cause]:
    """The tensors that matter to the variant and not at all to the port."""
    # To a port that reads rows as positions, a lone row is one key, which makes queries idle.
    port, probe = replace(comparison.port, row_by_row=False), comparison.probes.ordinary
    before, ignored, random = port.output(probe), [], np.random.default_rng(0)
    for count, name in enumerate(names):
        if count % 40 == 0:
            progress(f"Changing one tensor at a time ({count} of {len(names)})")
        noise = random.standard_normal(probe.weights[name].shape, dtype=np.float32)
        weights = port.constrain(probe.weights | {name: probe.weights[name] + noise})
        other = replace(probe, weights=weights)
        if np.array_equal(port.output(other), before, equal_nan=True) and (
            _movements(comparison, variant, other, probe.real)[1] > 100 * TOLERANCE
        ):
            ignored.append(name)
    if ignored:
        only_biases = all(name.endswith(".bias") for name in ignored)
        yield Cause(
            "missing-bias" if only_biases else "unused-weight",
            f"never reads {first_few(ignored, 6)}",
            "with other values in any one of them, its output is the same bit for bit",
            "load each into the model, and check that the forward pass uses it",
            usual.size_of_stale(ignored),
            tuple(ignored),
        )
