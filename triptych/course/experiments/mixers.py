"""Experiments on what has been added to attention, and on what takes its place."""

import numpy as np

from impl_numpy.attention import masked_softmax
from impl_numpy.modern import delta
from impl_numpy.modern.caps import SoftCap
from triptych.course import apparatus as lab
from triptych.course.apparatus import Result, noise, size, small


def grouped_queries() -> Result:
    """How many bytes does the cache of a layer with 8 query heads hold, as the text grows?"""
    mixers: dict[str, dict[str, object]] = {
        "plain attention": {},
        "2 key heads": {"num_kv_heads": 2},
        "a latent of 16 + 4": {"d_latent": 16, "d_shared_key": 4},
        "a window of 32": {"window": 32},
        "the delta rule": {"mixer_pattern": "d"},
    }
    held = {
        f"{n} tokens": [lab.cache_bytes(n, **x) for x in mixers.values()] for n in (16, 64, 256)
    }
    plain, grouped, latent, *_ = held["256 tokens"]
    saved = f"Grouping divides it by {plain / grouped:g}, and the latent by {plain / latent:g}."
    return {"mixer": mixers.keys(), **held}, f"{saved} The last two stop growing."


def delta_rule() -> Result:
    """A matrix of 32 × 32 is shown keys and their values. How well does it recall the first value,
    and the last? A cosine of 1 is perfect."""

    def recall(count: int, index: int) -> float:
        pairs = noise(2, 8, count, 1, 32)
        key, value = pairs / np.linalg.norm(pairs, axis=-1, keepdims=True)
        ones, empty = np.ones((8, count, 1)), np.zeros((8, 1, 32, 32))
        read = key[:, index] @ delta.delta_rule(key, key, value, 0 * ones, ones, empty)[1][:, 0]
        return (np.vecdot(read, value[:, index]) / np.linalg.norm(read, axis=-1)).mean()

    counts = (2, 8, 32, 256)
    first, last = ([recall(count, index) for count in counts] for index in (0, -1))
    table = {"pairs shown": counts, "the first": first, "the last": last}
    return table, f"A state that never grows must forget: the first fades to {first[-1]:.2f}."


def short_convolution() -> Result:
    """The token at position 1 is replaced. How far does the result move at each position?"""
    convolution = lab.layer(mixer_pattern="d").self_attention.convolution
    vectors, padding = noise(100, convolution.weight.shape[1]), np.zeros((1, 6), bool)
    gaps = lab.moved(lambda ids: convolution(vectors[ids], padding, None)[0], 1)
    table = {"position": range(6), "difference": gaps}
    return (
        table,
        f"It reaches {np.count_nonzero(gaps)} positions, one for each tap.",
    )


def qk_norm() -> Result:
    """The weights for Q and K grow, as they may in training. How large is the largest weight?"""
    growth, grown = (1, 3, 10), ("query.weight", "key.weight")
    models = [[small(grown, n, qk_norm=on) for n in growth] for on in (False, True)]
    maps = [[lab.traced("self_attention.weights", model) for model in row] for row in models]
    free, held = ([weights.max(axis=-1).mean() for weights in row] for row in maps)
    table = {"weights ×": growth, "no norm": free, "QK-norm": held}
    return table, f"Without the norm one key takes {free[-1]:.0%}, and the softmax stops learning."


def soft_caps() -> Result:
    """Scores pass through a cap of 50. What comes out?"""
    scores = np.array([1.0, 10, 50, 500])
    capped = SoftCap(50)(scores)
    table = {"score": scores, "capped": capped}
    return table, f"A score of 10 loses {1 - capped[1] / 10:.1%}, and none passes {capped[-1]:.0f}."


def output_gate() -> Result:
    """All the logits of the gate are set to one number. How large is attention's result?"""
    attend = lab.layer(attention_gate=True).self_attention
    x, mask, logits, sizes = noise(1, 8, 64), np.zeros((1, 1, 1, 8), bool), (5, 0, -5), []
    for logit in logits:
        attend.gate.weight[:], attend.gate.bias = 0, logit
        sizes.append(size(attend(x, x, mask)))
    table = {"gate's logits": logits, "result": sizes}
    return table, f"The weights still sum to 1, but a shut gate passes {sizes[2] / sizes[0]:.1%}."


def sinks() -> Result:
    """All of a query's 8 scores fall, as when no key suits it. What do its weights sum to?"""
    levels, mask = (5, 0, -5, -10), np.zeros((1, 1, 1, 8), bool)
    rules = masked_softmax, lab.layer(attention_sinks=True).self_attention.kernel.sinks
    plain, sunk = ([f(noise(1, 8, 1, 8) + n, mask).sum(-1).mean() for n in levels] for f in rules)
    table = {"scores near": levels, "softmax": plain, "with a sink": sunk}
    return table, f"A softmax must attend to something. With a sink, {sunk[2]:.0%} is spent at -5."


latent_attention = window = grouped_queries
