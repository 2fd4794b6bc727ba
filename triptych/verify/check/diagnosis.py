"""A check from start to finish: does the port agree, where does it first differ, and why."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from triptych.system.terminal import Progress
from triptych.verify.agreement import relative_error
from triptych.verify.check import estimates, remainder
from triptych.verify.check.altered import Altered
from triptych.verify.check.behaviour import Behaviour, observe
from triptych.verify.check.causes import Explanation
from triptych.verify.check.comparison import Comparison, UsualBatch
from triptych.verify.check.confirmation import Confirmation
from triptych.verify.check.differences import differences
from triptych.verify.check.divergence import first_divergence, magnified_divergence
from triptych.verify.check.faults import changed
from triptych.verify.check.faults.fault import Key, Variant
from triptych.verify.check.isolation import ProbeSet
from triptych.verify.check.length import LongSearch, first_wrong_position, long_rows
from triptych.verify.check.nans import banned, nan_cause, nan_probes
from triptych.verify.check.port import Port, Trace
from triptych.verify.check.probes import TOLERANCE, Probe, repeated
from triptych.verify.check.result import Cause, Diagnosis, Unexplained, unseen_at
from triptych.verify.check.search import Search
from triptych.verify.check.spelling import figure
from triptych.verify.user_models.crashes import Crash
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError


@dataclass(frozen=True)
class Findings:
    """A diagnosis, and what it rests on."""

    result: Diagnosis
    comparison: Comparison
    variant: Variant = field(default_factory=dict)  # that reproduces the port, as far as any does
    matched: Sequence[Probe] = ()
    confirmation: Confirmation | None = None  # while something is unexplained
    wrong_from: int | None = None  # the position from which only the long row is unexplained

    @property
    def usual(self) -> UsualBatch:
        return self.comparison.usual

    @cached_property
    def read(self) -> frozenset[Key]:
        return Altered(self.variant, self.comparison.probes.ordinary).read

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
    is_finite = np.isfinite(trace["output"][ordinary.real]) | banned(port, trace["output"])
    error = raw.error({}, ordinary) if is_finite.all() else np.inf
    step, step_error = first_divergence(ordinary, trace)
    result = Diagnosis(True, config, error, raw.allowance({}, ordinary), step, step_error)

    if error <= result.tolerance and not nan_probes(raw) and raw.explains({}):
        behaviour, start = Behaviour(raw), {}
    else:
        progress(f"Probing how {port.name} behaves")
        behaviour = observe(port, probes)
    if behaviour.comparison is None:
        rest = Unexplained(error, ("random weights",), behaviour.ruled_out)
        note = "Its output is NaN or random on every input, so nothing more could be compared."
        result = replace(result, causes=behaviour.causes, unexplained=rest, notes=(note,))
        findings = Findings(result, raw)
    else:
        findings = _Investigation(result, raw, behaviour, progress).run(start, is_draft)

    result = findings.result
    if (result.causes or result.unexplained) and step is None:
        step, step_error = magnified_divergence(raw) if len(trace) > 1 else (None, None)
        step, step_error = (
            (step, step_error) if step or error <= result.tolerance else ("output", error)
        )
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
        self, result: Diagnosis, raw: Comparison, behaviour: Behaviour, progress: Progress
    ) -> None:
        assert behaviour.comparison is not None
        self.result, self.raw, self.progress = result, raw, progress
        self.comparison, self.ruled_out = behaviour.comparison, behaviour.ruled_out
        self.causes = list(behaviour.causes)
        self.long_rows: list[Probe] = []  # those that were tried, from the longest down

    def run(self, start: Variant, is_draft: bool) -> Findings:
        variant = self._on_short_rows(start)
        comparison, complete = self.comparison, self.comparison.explains(variant)
        if complete and not (
            is_draft and any(x.settings for x in differences(comparison, variant))
        ):
            variant = self._on_a_long_row(variant)
        probes = comparison.whole(variant) if complete else comparison.every_probe(variant)
        probes += filter(comparison.usable, self.long_rows)
        matched = [probe for probe in probes if comparison.confirms(variant, probe)]
        failed = [probe for probe in probes if probe not in matched]
        return self._findings(variant, matched, failed, complete)

    def _on_short_rows(self, start: Variant) -> Variant:
        comparison = self.comparison
        if comparison.explains(start):
            return Search(comparison, self.progress).simplified(start) if start else start
        self.progress(f"Running {comparison.port.name} with one part switched on at a time")
        measured = {**estimates.logit_cap(comparison), **estimates.gain_offset(comparison)}
        windows = [*estimates.windows(comparison, comparison.probes.medium)]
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
        comparison = self.comparison
        self.long_rows = list(long_rows(comparison))
        row = next(filter(comparison.usable, self.long_rows), None)
        if row is None or comparison.confirms(variant, row):
            return variant
        found = LongSearch(comparison, self.progress, row).run(variant)
        return found if comparison.confirms(found, row) and comparison.explains(found) else variant

    def _findings(
        self, variant: Variant, matched: list[Probe], failed: list[Probe], complete: bool
    ) -> Findings:
        """`complete` says that the variant reproduces the port on all the short rows."""
        comparison, confirmation = self.comparison, None
        if not complete:
            confirmation = Confirmation(Search(comparison, self.progress), variant, matched, failed)
        if variant:
            self.progress("Measuring each cause")
        left = comparison.error(variant, comparison.probes.ordinary)
        explained, guesses = Explanation(comparison, variant, matched).causes(confirmation)
        named = {cause.id for cause in explained}
        causes = [
            self._sized(x, left if complete else None) for x in self.causes if x.id not in named
        ]
        causes += explained
        if not complete:
            causes += remainder.future_leaks(comparison, variant)
            causes += remainder.padding_leaks(comparison, variant)
            causes += remainder.unused(comparison, variant, failed, self.progress)
        nan, stray_nan = nan_cause(self.raw, comparison, variant, self.long_rows)
        causes += [nan] if nan else []

        rest, wrong_from, ruled_out = None, None, self.ruled_out
        if not complete:
            ruled_out += tuple(remainder.ruled_out(matched, failed))
            is_elsewhere = failed and comparison.probes.ordinary in matched
            size = comparison.error(variant, failed[-1]) if is_elsewhere else left
            rest = Unexplained(size, remainder.differs_on(failed), ruled_out)
        elif failed:
            wrong_from = first_wrong_position(comparison, variant, failed[0])
            where = f"{failed[0].label}, from position {wrong_from} on"
            ruled_out += (f"rows of up to {matched[-1].length} tokens: they match",)
            rest = Unexplained(comparison.error(variant, failed[0]), (where,), ruled_out)
        elif stray_nan:
            places = tuple(f"{probe.label} (NaN or infinity)" for probe in stray_nan)
            rest = Unexplained(self.result.error, places, ruled_out)
        elif not causes and self.result.error > self.result.tolerance:
            rest = Unexplained(self.result.error, ("random weights",), ruled_out)
        longest = max(probe.length for probe in (*matched, *failed, comparison.probes.ordinary))
        notes = (
            self._notes(variant, longest)
            if complete
            else remainder.unknown_parts(comparison, failed)
        )
        if comparison.config != self.raw.config:
            notes = [
                "Its output is all NaN, so the causes were found with one decoder layer.",
                *notes,
            ]
        result = replace(
            self.result,
            causes=tuple(causes),
            guesses=tuple(guesses),
            unexplained=rest,
            longest=longest,
            notes=tuple(notes),
        )
        return Findings(result, comparison, variant, matched, confirmation, wrong_from)

    def _sized(self, cause: Cause, left: float | None) -> Cause:
        """A cause that was found from behaviour, with its size."""
        if cause.id == "softmax-output" and (softmax := self.comparison.softmax):
            usual = self.comparison.usual
            log = log_softmax(usual.output, softmax.axis)
            return replace(cause, size=usual.error_of(log if softmax.log else np.exp(log)))
        return replace(cause, size=left) if cause.id == "low-precision" else cause

    def _notes(self, variant: Variant, longest: int) -> Iterable[str]:
        comparison = self.comparison
        if comparison.noise:
            yield f"Its rounding would hide any fault smaller than {figure(comparison.noise)}."
        elif not comparison.softmax and not variant:
            yield from _harmless_differences(comparison)
        limits = ""
        if refused := [row.length for row in self.long_rows if not comparison.usable(row)]:
            limits += f" It does not run on a row of {min(refused):,}."
        if unseen := unseen_at(comparison.config, longest):
            limits += f" That is too short to show {unseen}."
        if limits:
            yield f"The longest row that was compared has {longest:,} tokens.{limits}"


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
            expected = repeated(Altered({}, probe).output(), output.shape)
            finite = probe is ordinary or np.isfinite(output[where]).all()
            if finite and relative_error(output[where], expected[where]) > 100 * TOLERANCE:
                yield note
