"""A race's answer in words: which is fastest, by how much, how surely, and when compiling pays."""

from collections.abc import Iterator

from triptych.benchmarking.ratios import (
    FEWEST_ROUNDS,
    calls_to_catch_up,
    exceeds_noise,
    format_seconds,
    median,
    ratio,
)
from triptych.benchmarking.records import Entry, Race

_SLOW_START = 2  # a first call that takes as long as this many others is worth a sentence
_WITHOUT_COMPILER = {"torch-compiled": "torch-written", "nn-compiled": "nn-fused"}


def verdict(race: Race) -> str:
    """Empty where fewer than two contestants have a time."""
    timed, fastest = race.timed(), race.fastest()
    if fastest is None or len(timed) < 2:
        return ""
    alike = [x for x in timed if x is not fastest and x.in_float32 == fastest.in_float32]
    coarser = timed[: timed.index(fastest)]
    scope = " in float32" * bool(coarser)
    sentences = []
    if alike or not coarser:
        second = (alike or timed[1:])[0]
        sentences.append(f"{_name(fastest)} is the fastest{scope}: {_lead(fastest, second)}.")
    if coarser:
        sentences.append(f"In less precision, {_name(coarser[0])} is {_lead(coarser[0], fastest)}.")
    return " ".join([*sentences, *_slow_start(fastest, alike), *_compiling(timed)])


def _name(entry: Entry) -> str:
    """A label's comma would end the clause that it stands in."""
    library, _, variant = entry.label.partition(", ")
    return f"{library} ({variant})" if variant else library


def _lead(faster: Entry, slower: Entry) -> str:
    lead = ratio(slower, faster)
    if runs := len(lead.by_run):
        noise = f"and ahead in {sum(x > 1 for x in lead.by_run)} of {runs} runs"
    else:
        noise = {
            True: "which exceeds the noise",
            False: "which is within the noise",
            None: f"but it takes {FEWEST_ROUNDS} rounds to tell that from noise",
        }[exceeds_noise(faster, slower)]
    return f"{lead.value:.2f}× as fast as {_name(slower)}, {noise}"


def _slow_start(fastest: Entry, others: list[Entry]) -> Iterator[str]:
    first = fastest.first_call_seconds or 0
    catching_up = ((calls_to_catch_up(fastest, other) or 1, other.name) for other in others)
    calls, last_caught = max(catching_up, default=(1, ""))
    if last_caught == _WITHOUT_COMPILER.get(fastest.name):
        return  # the sentence on torch.compile says the same
    if calls > 1 and first > _SLOW_START * median(fastest):
        start = f"Its first call takes {format_seconds(first)}"
        yield f"{start}, so in total time it leads only after {_about(calls)}."


def _compiling(timed: list[Entry]) -> Iterator[str]:
    """Each model under `torch.compile`, against the same model without it."""
    by_name = {entry.name: entry for entry in timed}
    for compiled, eager in _WITHOUT_COMPILER.items():
        if compiled in by_name and eager in by_name:
            pair = by_name[compiled], by_name[eager]
            calls = calls_to_catch_up(*pair)
            if calls is None:
                outcome = "never pays"
            elif exceeds_noise(*pair):
                outcome = f"pays after {_about(calls)}"
            else:
                outcome = f"would pay after {_about(calls)}, but its gain may be noise"
            yield f"Against {_name(pair[1])}, torch.compile {outcome}."


def _about(calls: int) -> str:
    """Two digits, since it is divided by a difference of noisy times."""
    return f"about {float(f'{calls:.2g}'):,.0f} call{'s' * (calls > 1)}"
