"""A check from start to finish: does the port agree, where does it first differ, and why."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import impl_numpy
from triptych.checking import behaviour
from triptych.checking.causes import explain
from triptych.checking.knobs import Variant
from triptych.checking.lab import Lab
from triptych.checking.nans import nan_cause, nan_probes
from triptych.checking.port import Port, Trace, check_shape
from triptych.checking.preparation import Preparation, first_call, prepare
from triptych.checking.probes import TOLERANCE, Probe
from triptych.checking.result import Cause, Diagnosis, Unexplained, figure
from triptych.checking.search import Search
from triptych.checking.sizes import right_padded
from triptych.checking.variant import Run
from triptych.output.terminal import Progress, quiet
from triptych.running.agreement import TOLERANCES, relative_error, step_error
from triptych.sizing.needs import bytes_to_check
from triptych.system.memory import require_memory
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean, first_few
from triptych_specs.options import CLASSIC, require_options

MOST_SCANNED = 130  # tensors, each of which costs a call of the port


def diagnose(
    port: Port, config: TransformerConfig, seed: int, progress: Progress, known: Variant
) -> tuple[Diagnosis, Variant]:
    """The diagnosis and the variant behind it. `known` holds differences that are plain to see."""
    require_memory(bytes_to_check(config))
    require_options(config, CLASSIC, "check")
    progress("Comparing the port with the reference")
    ladder, trace, failure = first_call(port, config, seed)
    lab, reference = Lab(port, ladder), _reference(ladder.ordinary)
    step, step_miss = _first_divergence(ladder.ordinary, trace, reference)
    real = ladder.ordinary.real
    error = relative_error(trace["output"][real], reference["output"][real])
    result = Diagnosis(True, config, error, TOLERANCE, step, step_miss)

    variant: Variant = {}
    if error <= TOLERANCE and not nan_probes(lab) and Search(lab, progress).explains({}):
        result = replace(result, ok=step is None, notes=tuple(_notes(lab, variant)))
    else:
        progress("Probing the port's behaviour")
        prepared = prepare(port, ladder)
        result, variant = _investigate(result, lab, prepared, progress, known)
        if step is None:
            step, step_miss = _magnified_divergence(lab) if len(trace) > 1 else (None, None)
            result = replace(result, first_divergence=step or "output", divergence_error=step_miss)
    if failure is not None:
        if not any(cause.kind == "mistake" for cause in result.causes):
            raise failure
        equal = "lengths" if ladder.sizes.rows != ladder.sizes.src_len else "lengths and batch size"
        note = f"It runs only with equal {equal}, and was checked so. Otherwise {failure}"
        result = replace(result, notes=(note, *result.notes))
    return result, variant


def _reference(probe: Probe) -> Trace:
    weights = {name: weight.astype(np.float64) for name, weight in probe.weights.items()}
    model = impl_numpy.Transformer.from_weights(probe.config, weights)
    return model.trace(probe.ids.get("encoder"), probe.ids.get("decoder"))


def _first_divergence(
    probe: Probe, trace: Trace, reference: Trace
) -> tuple[str | None, float | None]:
    for name, value in trace.items():
        if name not in reference:
            raise InputError(f"{name!r} is not a trace name{did_you_mean(name, reference)}")
        check_shape(name, value.shape, reference[name].shape)
    src, tgt = (probe.padding(s) if s in probe.ids else None for s in ("encoder", "decoder"))
    for name in (name for name in reference if name in trace):
        error = step_error(name, trace[name], reference[name], src, tgt)
        if error > max(TOLERANCES["float32"].at(name), probe.tolerance):
            return name, error
    return None, None


def _magnified_divergence(lab: Lab) -> tuple[str | None, float | None]:
    """For a fault that ordinary weights do not show."""
    for probe in Search(lab, quiet).whole({}):
        if not lab.confirms({}, probe) and probe is not lab.ladder.leading:
            return _first_divergence(probe, lab.port(probe), _reference(probe))
    return None, None


def _investigate(
    result: Diagnosis, raw: Lab, prepared: Preparation, progress: Progress, variant: Variant
) -> tuple[Diagnosis, Variant]:
    lab, causes = prepared.lab, list(prepared.causes)
    rest: Unexplained | None
    if not prepared.comparable:
        rest = Unexplained(result.error, ("ordinary weights",), tuple(prepared.ruled_out))
        note = "Its output is NaN or random on every input, so nothing more could be compared."
        return replace(result, ok=False, causes=tuple(causes), unexplained=rest, notes=(note,)), {}

    search = Search(lab, progress)
    complete = search.explains(variant)
    if not complete:
        variant = search.run(variant)
        complete = search.explains(variant)
    if lab.noise and complete:
        exact = Search(Lab(lab.port, lab.ladder, lab.softmax), progress)
        if exact.explains(variant):  # what seemed rounding was a fault
            search, lab = exact, exact.lab
            causes = [cause for cause in causes if cause.id != "low-precision"]
    probes = search.whole(variant) if complete and not variant else search.probes(variant)
    matched = [probe for probe in probes if lab.confirms(variant, probe)]
    progress("Measuring each cause")
    explained = explain(lab, variant, matched, complete) if matched else []
    causes = [c for c in causes if c.id not in {cause.id for cause in explained}] + explained
    nan, stray_nan = nan_cause(raw, lab, variant)
    causes += [nan] if nan else []

    rest = None
    left = lab.error(variant, lab.ladder.ordinary)
    if not complete:
        failed = [probe for probe in probes if probe not in matched]
        found = [*behaviour.leaks(lab, variant)]
        found += behaviour.unused(lab, variant, _suspects(lab, failed), progress)
        ruled_out = prepared.ruled_out + _ruled_out(matched, failed)
        rest = Unexplained(left, _summary(failed), tuple(ruled_out))
        causes += found
    elif stray_nan or not causes:
        where = tuple(f"{probe.label} (NaN or infinity)" for probe in stray_nan)
        rest = Unexplained(result.error, where or ("ordinary weights",), (*prepared.ruled_out,))
    causes = [replace(cause, size=_size(cause, lab, left, complete)) for cause in causes]
    notes = tuple(_notes(lab, variant)) if complete else ()
    if lab.config != raw.config:
        notes += ("Its output is all NaN, so the causes were found with one decoder layer.",)
    return replace(result, ok=False, causes=tuple(causes), unexplained=rest, notes=notes), variant


def _size(cause: Cause, lab: Lab, left: float, complete: bool) -> float | None:
    """The size of a cause that was found from behaviour."""
    if cause.id == "low-precision" and complete:
        return left
    if cause.id != "softmax-output" or lab.softmax is None:
        return cause.size
    probe = right_padded(lab.config, lab.ladder.weights)
    logits = Run(lab.config, {}, probe, np.float64).output()
    log = logits - np.logaddexp.reduce(logits, axis=lab.softmax.axis, keepdims=True)
    return relative_error((log if lab.softmax.log else np.exp(log))[probe.real], logits[probe.real])


def _suspects(lab: Lab, failed: list[Probe]) -> list[str]:
    """The tensors that the failing probes test, outer layers first."""
    focus = tuple(place for probe in failed if not probe.whole for place in probe.focus)
    names = [name for name in lab.ladder.weights if name.startswith(focus or "")]
    return sorted(names, key=lambda name: ".layers." in name and ".0." not in name)[:MOST_SCANNED]


def _summary(failed: list[Probe]) -> tuple[str, ...]:
    labels = list(dict.fromkeys(probe.label for probe in failed))
    return (*labels[:3], *([f"{len(labels) - 3} more probes"] if len(labels) > 3 else []))


def _ruled_out(matched: list[Probe], failed: list[Probe]) -> list[str]:
    ruled_out = []
    for kind in ("feed_forward", "self_attention", "cross_attention"):
        good, bad = (
            {p.focus[0] for p in ps if p.focus[0].endswith(kind)} for ps in (matched, failed)
        )
        if good - bad:
            which = first_few(sorted(good - bad)) if bad else f"every {kind} sublayer"
            ruled_out.append(f"{which}: each matches when switched on alone")
    if any(probe.label.startswith("the embedding") for probe in matched):
        ruled_out.append("the last stack's embedding and the output layer: they match alone")
    return ruled_out


def _notes(lab: Lab, variant: Variant) -> Iterator[str]:
    """Differences that are no fault."""
    config, ordinary, leading = lab.config, lab.ladder.ordinary, lab.ladder.leading
    if lab.noise:
        yield f"Its rounding would hide any fault smaller than {figure(lab.noise)}."
    if lab.softmax or lab.noise or variant:
        return
    places = {
        "Its values at padded positions differ from ours. Nothing should read them.": (
            ordinary,
            ~ordinary.real,
        ),
        "For a source that is all padding its answer is finite, but not ours (no attention).": (
            leading,
            leading.real & ~leading.defined,
        ),
    }
    for note, (probe, where) in places.items():
        output = lab.output(probe) if where.any() else None
        if output is not None:
            expected = Run(config, variant, probe).output()
            finite = probe is ordinary or np.isfinite(output[where]).all()
            if finite and relative_error(output[where], expected[where]) > 100 * TOLERANCE:
                yield note
