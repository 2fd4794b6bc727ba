"""A check from start to finish: does the port agree, where does it first differ, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from triptych.system.terminal import Progress
from triptych.verify.agreement import relative_error
from triptych.verify.check import behaviour, estimates
from triptych.verify.check.causes import Explanation
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.confirmation import Confirmation
from triptych.verify.check.differences import differences
from triptych.verify.check.divergence import first_divergence, magnified_divergence
from triptych.verify.check.faults import changed
from triptych.verify.check.faults.fault import Key, Variant
from triptych.verify.check.forward import Run
from triptych.verify.check.length import LongRow, LongSearch, first_wrong_position, long_row
from triptych.verify.check.nans import nan_cause, nan_probes
from triptych.verify.check.port import Port
from triptych.verify.check.preparation import Preparation, first_call, prepare
from triptych.verify.check.probes import TOLERANCE, Probe, repeated
from triptych.verify.check.result import Cause, Diagnosis, Guess, Unexplained
from triptych.verify.check.search import Search
from triptych.verify.check.sizes import UsualBatch
from triptych.verify.check.spelling import figure
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import first_few

MOST_SCANNED = 130  # tensors, each of which costs a call of the port


@dataclass(frozen=True)
class Findings:
    """A diagnosis, and what it rests on."""

    result: Diagnosis
    comparison: Comparison
    variant: Variant = field(default_factory=dict)  # that reproduces the port, as far as any does
    matched: Sequence[Probe] = ()
    confirmation: Confirmation | None = None  # while something is unexplained
    wrong_from: int | None = None  # the position from which only the long row is unexplained

    @cached_property
    def usual(self) -> UsualBatch:
        return UsualBatch(self.comparison.config, self.comparison.probes.weights)

    @property
    def read(self) -> frozenset[Key]:
        return self.comparison.fit(self.variant, self.comparison.probes.ordinary).read

    @property
    def left(self) -> float:
        """The error on the ordinary probe, with the variant allowed for."""
        return self.comparison.error(self.variant, self.comparison.probes.ordinary)

    def is_needed(self, undone: Variant) -> bool:
        """Whether the probes show beyond doubt that the port does not have these other values."""
        rest = {**self.variant, **undone}
        if self.confirmation:
            return self.confirmation.doubt(rest) is None
        return not all(self.comparison.matches(rest, probe) for probe in self.matched)


def diagnose(
    port: Port,
    config: TransformerConfig,
    seed: int,
    progress: Progress,
    start: Variant,
    is_draft: bool = False,
) -> Findings:
    """`start` holds differences that are likely, from which the search sets out.

    A draft is done again if it finds settings, so it then leaves the long row for that time.
    """
    progress(f"Comparing {port.name} with the reference")
    probes, trace, failure = first_call(port, config, seed)
    raw, ordinary = Comparison(port, probes), probes.ordinary
    expected = repeated(Run({}, ordinary, np.float64).output(), trace["output"].shape)
    error = relative_error(trace["output"][ordinary.real], expected[ordinary.real])
    step, step_error = first_divergence(ordinary, trace)
    result = Diagnosis(True, config, error, TOLERANCE, step, step_error)

    if error < 100 * TOLERANCE and not nan_probes(raw) and raw.explains({}):
        result = replace(result, tolerance=raw.allowance({}, ordinary))
        findings = _Investigation(result, raw, Preparation(raw), progress).run({})
    else:
        progress(f"Probing how {port.name} behaves")
        findings = _Investigation(result, raw, prepare(port, probes), progress).run(start, is_draft)
    result = findings.result
    if (result.causes or result.unexplained) and step is None:
        step, step_error = magnified_divergence(raw) if len(trace) > 1 else (None, None)
        step, step_error = (step, step_error) if step or error <= TOLERANCE else ("output", error)
        result = replace(result, first_divergence=step or "output", divergence_error=step_error)
    if result.first_divergence is None and not port.is_model:
        # A function was given the config, so it cannot agree while it crashes on what that allows.
        for probe, error_there in findings.comparison.refusals.items():
            if probe.whole:
                error_there.args = (f"on {probe.label}, {error_there}",)
                raise error_there
    if failure is not None:
        if not any(cause.kind == "mistake" for cause in result.causes):
            raise failure
        equal = "lengths" if probes.sizes.rows != probes.sizes.src_len else "lengths and batch size"
        note = f"It runs only with equal {equal}, and was checked so. Otherwise {failure}"
        result = replace(result, notes=(note, *result.notes))
    return replace(findings, result=replace(result, ok=result.first_divergence is None))


class _Investigation:
    def __init__(
        self, result: Diagnosis, raw: Comparison, prepared: Preparation, progress: Progress
    ) -> None:
        self.result, self.raw, self.progress = result, raw, progress
        self.prepared, self.comparison = prepared, prepared.comparison
        self.causes = list(prepared.causes)
        self.row = LongRow(None, None, ())

    def run(self, start: Variant, is_draft: bool = False) -> Findings:
        if not self.prepared.comparable:
            rest = Unexplained(self.result.error, ("random weights",), (*self.prepared.ruled_out,))
            note = "Its output is NaN or random on every input, so nothing more could be compared."
            causes = tuple(self.causes)
            result = replace(self.result, causes=causes, unexplained=rest, notes=(note,))
            return Findings(result, self.comparison)
        variant = self._on_short_rows(start)
        comparison, complete = self.comparison, self.comparison.explains(variant)
        probes = comparison.whole(variant) if complete else comparison.every_probe(variant)
        is_repeated = is_draft and any(x.settings for x in differences(comparison, variant))
        if complete and not is_repeated:
            variant = self._on_a_long_row(variant)
            probes = [*comparison.whole(variant), *filter(None, [self.row.probe])]
        matched = [probe for probe in probes if comparison.confirms(variant, probe)]
        failed = [probe for probe in probes if probe not in matched]
        return self._findings(variant, matched, failed, complete)

    def _on_short_rows(self, start: Variant) -> Variant:
        comparison = self.comparison
        if comparison.explains(start):
            return Search(comparison, self.progress).simplified(start) if start else start
        self.progress(f"Running {comparison.port.name} with one part switched on at a time")
        measured = {**estimates.logit_cap(comparison), **estimates.gain_offset(comparison)}
        windows = [*estimates.windows(comparison, comparison.probes.medium())]
        start = changed(comparison.config, start, measured)
        variant = Search(comparison, self.progress, windows).run(start)
        if comparison.noise and comparison.explains(variant):
            exact = Comparison(comparison.port, comparison.probes, comparison.softmax)
            if exact.explains(variant):  # what seemed rounding was a fault
                self.comparison = exact
                self.causes = [cause for cause in self.causes if cause.id != "low-precision"]
        return variant

    def _on_a_long_row(self, variant: Variant) -> Variant:
        self.progress("Comparing on a long row")
        self.row = long_row(self.comparison)
        if self.row.probe is None or self.comparison.confirms(variant, self.row.probe):
            return variant
        found = LongSearch(self.comparison, self.progress, self.row.probe).run(variant)
        is_whole = self.comparison.confirms(found, self.row.probe) and self.comparison.explains(
            found
        )
        return found if is_whole else variant

    def _findings(
        self, variant: Variant, matched: list[Probe], failed: list[Probe], complete: bool
    ) -> Findings:
        comparison, causes = self.comparison, self.causes
        guesses: list[Guess] = []
        left = comparison.error(variant, comparison.probes.ordinary)
        nan, stray_nan = nan_cause(self.raw, comparison, variant)
        stray_nan = stray_nan or self._nan_on_unpadded_rows()
        confirmation = None
        if not complete:
            confirmation = Confirmation(Search(comparison, self.progress), variant, matched, failed)
        if variant or causes or not complete:
            self.progress("Measuring each cause")
            usual = UsualBatch(comparison.config, comparison.probes.weights)
            explained, guesses = Explanation(comparison, variant, matched, usual).causes(
                confirmation
            )
            causes = [self._sized(c, usual, left if complete else None) for c in causes]
            causes = [c for c in causes if c.id not in {x.id for x in explained}] + explained
            if not complete:
                causes += behaviour.leaks(comparison, variant)
                names = _suspects(comparison, failed)
                causes += behaviour.unused(comparison, variant, names, usual, self.progress)
        causes = [*causes, *filter(None, [nan])]

        rest, wrong_from, ruled_out = None, None, tuple(self.prepared.ruled_out)
        if not complete:
            rest = Unexplained(left, _summary(failed), (*ruled_out, *_ruled_out(matched, failed)))
        elif failed:
            wrong_from = first_wrong_position(comparison, variant, failed[0])
            where = f"{failed[0].label}, from position {wrong_from} on"
            shorter = f"rows of up to {matched[-1].length} tokens: they match"
            rest = Unexplained(
                comparison.error(variant, failed[0]), (where,), (*ruled_out, shorter)
            )
        elif stray_nan:
            places = tuple(f"{probe.label} (NaN or infinity)" for probe in stray_nan)
            rest = Unexplained(self.result.error, places, ruled_out)
        elif not causes and self.result.error > self.result.tolerance:
            rest = Unexplained(self.result.error, ("random weights",), ruled_out)
        longest = max(probe.length for probe in (*matched, *failed, comparison.probes.ordinary))
        result = replace(
            self.result,
            causes=tuple(causes),
            guesses=tuple(guesses),
            unexplained=rest,
            longest=longest,
            notes=tuple(self._notes(variant, longest, complete)),
        )
        return Findings(result, comparison, variant, matched, confirmation, wrong_from)

    def _nan_on_unpadded_rows(self) -> list[Probe]:
        """The probes that are NaN though a plain row is not, which no mask can account for."""
        comparison, probes = self.comparison, self.comparison.probes
        if comparison.noise or not comparison.is_finite(probes.medium()):
            return []
        # A model's longest row is not known, and JAX gives NaN beyond the end of a table.
        rows = [self.row.probe] if comparison.port.is_model else self.row.tried
        unpadded = [probe for probe in probes.whole({}, False) if probe.tolerance > TOLERANCE]
        return [probe for probe in (*unpadded, *rows) if probe and not comparison.is_finite(probe)]

    def _sized(self, cause: Cause, usual: UsualBatch, left: float | None) -> Cause:
        """A cause that was found from behaviour, with its size."""
        softmax = self.comparison.softmax
        if cause.id == "softmax-output" and softmax:
            log = usual.output - np.logaddexp.reduce(usual.output, softmax.axis, keepdims=True)
            return replace(cause, size=usual.error_of(log if softmax.log else np.exp(log)))
        return replace(cause, size=left) if cause.id == "low-precision" else cause

    def _notes(self, variant: Variant, longest: int, complete: bool) -> Iterator[str]:
        comparison, config = self.comparison, self.comparison.config
        if config != self.raw.config:
            yield "Its output is all NaN, so the causes were found with one decoder layer."
        if not complete:
            return
        if comparison.noise:
            yield f"Its rounding would hide any fault smaller than {figure(comparison.noise)}."
        elif not comparison.softmax and not variant:
            yield from _harmless_differences(comparison)
        limits = ""
        if self.row.refused:
            limits += f" It does not run on a row of {self.row.refused:,}."
        if config.window and config.window >= longest:
            limits += f" That is too short to show the window of {config.window:,}."
        if limits:
            yield f"The longest row that was compared has {longest:,} tokens.{limits}"


def _suspects(comparison: Comparison, failed: list[Probe]) -> list[str]:
    """The tensors that the failing probes test, outer layers first."""
    focus = tuple(place for probe in failed if not probe.whole for place in probe.focus)
    names = [name for name in comparison.probes.weights if name.startswith(focus or "")]
    return sorted(names, key=lambda name: ".layers." in name and ".0." not in name)[:MOST_SCANNED]


def _summary(failed: list[Probe]) -> tuple[str, ...]:
    labels = list(dict.fromkeys(probe.label for probe in failed))
    return (*labels[:3], *([f"{len(labels) - 3} more probes"] if len(labels) > 3 else []))


def _ruled_out(matched: list[Probe], failed: list[Probe]) -> Iterator[str]:
    good, bad = ({probe.focus[0] for probe in probes} for probes in (matched, failed))
    for kind in ("feed_forward", "self_attention", "cross_attention"):
        if right := sorted(part for part in good - bad if part.endswith(kind)):
            is_all = not any(part.endswith(kind) for part in bad)
            which = f"every {kind} sublayer" if is_all else first_few(right)
            yield f"{which}: each matches when switched on alone"
    if any(probe.label.startswith("the embedding") for probe in matched):
        yield "the last stack's embedding and the output layer: they match alone"


def _harmless_differences(comparison: Comparison) -> Iterator[str]:
    ordinary, leading = comparison.probes.ordinary, comparison.probes.leading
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
        output = comparison.output(probe) if where.any() else None
        if output is not None:
            expected = repeated(Run({}, probe).output(), output.shape)
            finite = probe is ordinary or np.isfinite(output[where]).all()
            if finite and relative_error(output[where], expected[where]) > 100 * TOLERANCE:
                yield note
