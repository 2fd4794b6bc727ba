"""What became of each of the original's weights."""

from dataclasses import dataclass

from triptych.verify.diff.weight_pairs import WeightPair, Weights


@dataclass(frozen=True)
class WeightNote:
    """`suspect` says that it bears on the first difference. The others are mere facts."""

    kind: str
    original: str | None
    port: str | None
    detail: str = ""
    suspect: bool = False


def audit(original: Weights, port: Weights, pairs: list[WeightPair]) -> list[WeightNote]:
    was_recorded = any(map(port.is_used, port.names))

    def kind(name: str, otherwise: str) -> str:
        return "never used" if was_recorded and not port.is_used(name) else otherwise

    mine, theirs = {pair.original for pair in pairs}, {pair.port for pair in pairs}
    used = filter(original.is_used, original.names)
    return [
        *(WeightNote(kind(p.port, p.relation), p.original, p.port, p.detail) for p in pairs),
        *(WeightNote("unpaired", name, None) for name in used if name not in mine),
        *(WeightNote(kind(n, "unpaired"), None, n) for n in port.names if n not in theirs),
    ]


def with_suspects(notes: list[WeightNote], suspects: list[WeightNote]) -> list[WeightNote]:
    """Each suspect comes first, and takes the place of the plain notes on its weights."""
    named = {(s.original, s.port) for s in suspects}
    named |= {half for one, other in named for half in ((one, None), (None, other))}
    return suspects + [note for note in notes if (note.original, note.port) not in named]
