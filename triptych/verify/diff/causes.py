"""The usual slips in attention, each named only where the recorded values show it."""

from collections.abc import Iterator

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.layouts import correlations, transpositions
from triptych.verify.diff.lines.divergence import Divergence
from triptych.verify.diff.lines.graph import Graph
from triptych.verify.diff.result import Pattern
from triptych.verify.recording.values import ancestors, sketch, widened

_MOST_HEADS, _MOST_STEPS = 128, 24


def usual_causes(divergence: Divergence, batch: int) -> Iterator[Pattern | None]:
    mine = _next_attention(divergence.original, divergence.first_original)
    theirs = _next_attention(divergence.port, divergence.first_port)
    if mine is None or theirs is None:
        return
    twins, expected = divergence.port.twins, divergence.original.values[mine]
    tolerance = 10 * (twins.noise_of(expected) + twins.noise_of(divergence.value))
    for actual in _steps_before(divergence.port, theirs):
        for vectors in _steps_before(divergence.original, mine):
            if (vectors.size, vectors.shape[-1]) == (actual.size, actual.shape[-1]):
                yield _rotation(vectors, actual, tolerance)
    if expected.data is not None and (data := divergence.port.values[theirs].data) is not None:
        yield _tiled_heads(widened(expected.data), widened(data), batch)


def _next_attention(side: Graph, index: int) -> int | None:
    """The first product from here on, if both of its factors depend on the input."""
    products = (
        i for i in (index, *sorted(side.descendants(index))) if side.values[i].kind == "product"
    )
    return next((i for i in list(products)[:1] if len(side.parents(i)) > 1), None)


def _steps_before(side: Graph, index: int) -> list[HostArray]:
    """The values without a twin that lead to it, the latest first, as rows of a head's size."""
    steps = sorted(ancestors(side.values, [index]).intersection(side.unconfirmed) - {index})
    arrays = (side.values[i].data for i in steps[::-1][:_MOST_STEPS])
    wide = (widened(x).reshape(*x.shape[:-1], -1) for x in arrays if x is not None and x.ndim > 1)
    return [
        x.reshape(-1, x.shape[-1]) / np.sqrt((x * x).mean())
        for x in wide
        if x.shape[-1] % 2 == 0 and x.shape[-1] > 2
    ]


def _rotation(expected: HostArray, actual: HostArray, tolerance: float) -> Pattern | None:
    """A rotation keeps the length of each head, and of each pair that it turns."""

    def same(one: HostArray, other: HostArray) -> bool:
        mine, theirs = sketch(one), sketch(other)
        return (
            mine.counts == theirs.counts
            and mine.is_telling
            and mine.distance(theirs.ranks) <= tolerance
        )

    def pairings(x: HostArray) -> list[HostArray]:
        """As halves or as neighbours, of all of a head or of its start."""
        starts = [
            x[:, :n] for n in (x.shape[1] // share for share in (1, 2, 4)) if n % 2 == 0 and n > 2
        ]
        halves = [s.reshape(len(x), 2, -1).swapaxes(1, 2) for s in starts]
        return halves + [s.reshape(len(x), -1, 2) for s in starts]

    if same(expected**2, actual**2) or not same((expected**2).sum(1), (actual**2).sum(1)):
        return None
    for mine in pairings(expected):
        for theirs in pairings(actual):
            if same((mine**2).sum(2), (theirs**2).sum(2)) and not same(mine**2, theirs**2):
                if same(mine[:, 0], theirs[:, 0]):
                    text = "The fastest rotary pair is right and slower ones are not"
                    return Pattern(
                        "rotary base", f"{text}: the rotary base or its scaling differs."
                    )
                text = "Even the fastest rotary pair is turned by another angle, or not at all"
                return Pattern("rotary angles", f"{text}: check the positions and the direction.")
    text = "The rotation pairs other dimensions of a head, such as neighbours for halves"
    return Pattern("rotary pairs", f"{text}, as when q or k weights are not permuted.")


def _tiled_heads(expected: HostArray, actual: HostArray, batch: int) -> Pattern | None:
    """Tiling gives a query head the right key head only where h // group == h % key_heads."""
    if expected.size != actual.size:
        return None
    views = [view.ravel() for _, view in transpositions(actual)]
    actual = views[correlations(views, [expected.ravel()]).argmax()]
    for heads in (n for n in range(4, _MOST_HEADS + 1) if expected.size % (batch * n) == 0):
        mine, theirs = (
            x.reshape(batch, heads, -1).swapaxes(0, 1).reshape(heads, -1)
            for x in (expected, actual)
        )
        is_right = np.diag(correlations(list(mine), list(theirs))) > 0.999
        for key_heads in (n for n in range(2, heads) if heads % n == 0):
            h = np.arange(heads)
            if np.array_equal(is_right, h // (heads // key_heads) == h % key_heads):
                right = f"Only heads {', '.join(map(str, h[is_right]))} of {heads} are right"
                cause = f"one side tiles its {key_heads} key or value heads, and one repeats each"
                return Pattern("tiled heads", f"{right}: {cause}.")
    return None
