"""The usual slips in attention, each named only where the recorded values show it."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from jaxtyping import Float

from triptych.models.running.backends import HostArray
from triptych.verify.diff.layouts import correlations, transpositions
from triptych.verify.diff.lines.divergence import Divergence
from triptych.verify.diff.lines.graph import Graph
from triptych.verify.diff.result import Pattern
from triptych.verify.recording.values import ancestors, sketch, widened

_MOST_HEADS, _MOST_STEPS = 128, 24
_ROTARY = {
    "pairs": "The rotation pairs other dimensions of a head, such as neighbours for halves, as "
    "when query or key weights are not permuted.",
    "base": "The fastest rotary pair is right and slower ones are not: the rotary base or its "
    "scaling differs.",
    "angles": "Even the fastest rotary pair is turned by another angle, or not at all: check the "
    "positions, their scaling and the direction.",
}

Heads = Float[np.ndarray, "vectors d_head"]


def usual_causes(divergence: Divergence, batch: int) -> Iterator[Pattern]:
    original, port = divergence.original, divergence.port
    mine = _next_attention(original, divergence.first_original)
    theirs = _next_attention(port, divergence.first_port)
    if mine is None or theirs is None:
        return
    tolerance = 10 * sum(map(port.twins.noise_of, (original.values[mine], divergence.value)))
    options = product(_heads_before(original, mine), _heads_before(port, theirs))
    slips = [_rotation(one, other, tolerance) for one, other in options if one.shape == other.shape]
    # Where a head is only partly rotated, the pairs may show in that part alone.
    for slip in sorted(filter(None, slips), key=lambda slip: slip == "pairs"):
        yield Pattern(f"rotary {slip}", _ROTARY[slip])
    right, wrong = original.values[mine].data, port.values[theirs].data
    if right is not None and wrong is not None and right.size == wrong.size:
        yield from _tiled_heads(right, wrong, batch)


def _next_attention(side: Graph, index: int) -> int | None:
    """The first product from here on, if both of its factors depend on the input."""
    later = [index, *sorted(side.descendants(index))]
    found = next((i for i in later if side.values[i].kind == "product"), None)
    return found if found is not None and len(side.parents(found)) > 1 else None


def _heads_before(side: Graph, index: int) -> Iterator[Heads]:
    """The values without a twin that lead to it, the latest first, and all at one scale."""
    steps = ancestors(side.values, [index]).intersection(side.unconfirmed) - {index}
    computed = {i for i in steps if side.values[i].kind == "arithmetic"}
    for step in sorted(steps, reverse=True)[:_MOST_STEPS]:
        data = side.values[step].data
        # What only rearranges or negates a right value has not been rotated yet.
        if data is not None and data.ndim > 1 and computed & ancestors(side.values, [step]):
            heads = widened(data).reshape(data.size // data.shape[-1], -1)
            if heads.shape[1] % 2 == 0 and heads.shape[1] > 2:
                yield heads / np.sqrt((heads**2).mean())


def _rotation(expected: Heads, actual: Heads, tolerance: float) -> str | None:
    """A rotation keeps the length of each head, and of each pair that it turns."""

    def same(one: HostArray, other: HostArray) -> bool:
        mine, theirs = sketch(one), sketch(other)
        return mine.counts == theirs.counts and bool(mine.distance(theirs.ranks) <= tolerance)

    lengths = (expected**2).sum(1), (actual**2).sum(1)
    if same(expected**2, actual**2) or not same(*lengths) or lengths[0].std() < 100 * tolerance:
        return None
    for size in range(expected.shape[1], 2, -2):
        for mine, theirs in product(_pairings(expected[:, :size]), _pairings(actual[:, :size])):
            if same((mine**2).sum(2), (theirs**2).sum(2)) and not same(mine**2, theirs**2):
                return "base" if same(mine[:, 0], theirs[:, 0]) else "angles"
    return "pairs"


def _pairings(heads: Heads) -> list[Float[np.ndarray, "vectors pairs 2"]]:
    """As halves, and as neighbours."""
    return [heads.reshape(len(heads), 2, -1).swapaxes(1, 2), heads.reshape(len(heads), -1, 2)]


def _tiled_heads(expected: HostArray, actual: HostArray, batch: int) -> Iterator[Pattern]:
    """Tiling gives query head h the right key head only where h // group == h % key_heads."""
    views = [view.ravel() for _, view in transpositions(actual)]
    actual = views[correlations(views, [expected.ravel()]).argmax()]
    for count in (n for n in range(4, _MOST_HEADS + 1) if expected.size % (batch * n) == 0):
        heads = (list(x.reshape(batch, count, -1).swapaxes(0, 1)) for x in (expected, actual))
        is_right, h = np.diag(correlations(*heads)) > 0.999, np.arange(count)
        for key_heads in (n for n in range(2, count) if count % n == 0):
            if np.array_equal(is_right, h // (count // key_heads) == h % key_heads):
                right = f"Only heads {', '.join(map(str, h[is_right]))} of {count} are right"
                cause = f"one side tiles its {key_heads} key or value heads, and one repeats each"
                yield Pattern("tiled heads", f"{right}: {cause}.")
