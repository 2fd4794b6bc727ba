"""Experiments on what has changed since 2017."""

import math

import numpy as np

from impl_numpy import create_future_mask
from impl_numpy.attention import masked_softmax
from impl_numpy.cache import Cache
from impl_numpy.modern import delta
from impl_numpy.modern.balancing import balancing_loss, count_choices
from impl_numpy.modern.caps import SoftCap
from impl_numpy.modern.rotary import Rotary
from triptych.course import apparatus as lab
from triptych.course.apparatus import TOKENS, WIDTH, Result, layer, noise, size, small

GROWTH = (1, 10, 100)


def rms_norm() -> Result:
    """A norm's input is scaled or shifted. How far does its output move?"""
    x, norms = noise(8, WIDTH), [layer(norm=kind).feed_forward_norm for kind in ("layer", "rms")]
    old, new = ([round(size(f(y) - f(x)), 4) for y in (100 * x, x + 1)] for f in norms)
    table = {"input": ["× 100", "+ 1"], "LayerNorm": old, "RMSNorm": new}
    return table, f"Both undo a scale. RMSNorm does not centre: a shift moves it {new[1]:.2f}."


def rotary() -> Result:
    """The same query and key stand at different positions. What is their product?"""
    turn, both = Rotary(lab.ONE_LAYER), noise(1, 2, 1, 8)
    places = [(3, 0), (103, 100), (10003, 10000), (4, 0), (20, 0)]
    scores = [turn(both, np.array([pair])).prod(axis=1).sum() for pair in places]
    table = {"query at, key at": [f"{q}, {k}" for q, k in places], "product": scores}
    return table, f"Three positions apart, it is {scores[0]:.2f} wherever they stand."


def long_context() -> Result:
    """A head of 32 pairs knows 2,048 positions, and is given 8,192. Which angles are new to it?"""
    trained = lab.ONE_LAYER.replace(head_size=64, rotary_original_len=2048)
    seen, kinds = Rotary(trained).angles(np.array([[2048]])), ("none", "linear", "llama3", "yarn")
    turns = [Rotary(trained.replace(rotary_scaling=x, rotary_factor=4.0)) for x in kinds]
    angles = [turn.angles(np.array([[1, 8191]]))[0] for turn in turns]
    new = [np.count_nonzero((seen < math.tau) & (x[1] > seen)) for x in angles]
    steps = [x[0, 0] for x in angles]
    table = {"scaling": kinds, "pairs at new angles": new, "angle between neighbours": steps}
    return table, f"{new[0]} slow pairs need scaling. Linear scaling blurs the neighbours as well."


def no_positions() -> Result:
    """A decoder has no positions, and two earlier tokens swap. How far do its last logits move?"""
    depths, ids, swapped = (1, 2, 4), TOKENS[:, :4], TOKENS[:, [1, 0, 2, 3]]
    models = [small(positions="none", num_decoder_layers=depth) for depth in depths]
    gaps = [size((model(tgt=ids) - model(tgt=swapped))[:, -1]) for model in models]
    table = {"layers": depths, "difference": gaps}
    return table, f"From two layers on, the mask alone tells the order: they move {gaps[1]:.2f}."


def relative_bias() -> Result:
    """How many different biases does a decoder's head have for each range of distances?"""
    bias = layer(positions="relative").self_attention.kernel.relative_bias
    ranges = [(0, 16), (16, 32), (32, 128), (128, 4096)]
    counts = [len(np.unique(bias(np.arange(*ends)[None, None])[0, 0])) for ends in ranges]
    table = {"distances": [f"{a} to {b - 1}" for a, b in ranges], "biases": counts}
    return table, f"The nearest {counts[0]} have a bias each, and all the far ones share."


def grouped_queries() -> Result:
    """How many bytes of float32 does a layer with 8 query heads cache, as the text grows?"""

    def held(length: int, **fields: object) -> int:
        cache, mask = Cache(small(**fields), room=length), create_future_mask(length)
        cache.step(TOKENS[:, :length], np.arange(length)[None], mask, last=1)
        return sum(x.size * 4 for state in cache.layers[0] if state for x in state.arrays)

    mixers: dict[str, dict[str, object]] = {
        "plain attention": {},
        "2 key heads": {"num_kv_heads": 2},
        "a latent of 16 + 4": {"d_latent": 16, "d_shared_key": 4},
        "a window of 32": {"window": 32},
        "the delta rule": {"mixer_pattern": "d"},
    }
    table = {f"{n} tokens": [held(n, **x) for x in mixers.values()] for n in (16, 64, 256)}
    plain, grouped, latent, *_ = table["256 tokens"]
    saved = f"Grouping divides it by {plain / grouped:g}, and the latent by {plain / latent:g}."
    return {"mixer": mixers.keys(), **table}, f"{saved} A window or a state sets a limit."


def delta_rule() -> Result:
    """A 32 × 32 matrix is shown keys and values. What is the cosine of a value with its recall?"""

    def recall(count: int, index: int) -> float:
        pairs = noise(2, 8, count, 1, 32)
        key, value = pairs / np.linalg.norm(pairs, axis=-1, keepdims=True)
        ones, empty = np.ones((8, count, 1)), np.zeros((8, 1, 32, 32))
        read = key[:, index] @ delta.delta_rule(key, key, value, 0 * ones, ones, empty)[1][:, 0]
        return (np.vecdot(read, value[:, index]) / np.linalg.norm(read, axis=-1)).mean()

    counts = (2, 8, 32, 256)
    first, last = ([recall(count, index) for count in counts] for index in (0, -1))
    table = {"pairs shown": counts, "the first": first, "the last": last}
    return table, f"Even with no decay, later pairs overwrite the first: {first[-1]:.2f} is left."


def short_convolution() -> Result:
    """The token at position 1 is replaced. How far does the result move at each position?"""
    convolution = layer(mixer_pattern="d").self_attention.convolution
    vectors, padding = noise(100, convolution.weight.shape[1]), np.zeros((1, 6), bool)
    gaps = lab.moved(lambda ids: convolution(vectors[ids], padding, None)[0], 1)
    table = {"position": range(6), "difference": gaps}
    return table, f"It reaches {np.count_nonzero(gaps)} positions, one for each tap."


def qk_norm() -> Result:
    """The weights for Q and K grow, as they may in training. How large is the largest score?"""

    def largest(growth: int, **fields: object) -> float:
        model = small(("query.weight", "key.weight"), growth, **fields)
        query, key = (lab.traced(f"self_attention.{name}", model) for name in ("query", "key"))
        return np.einsum("bqhd,bkhd->bhqk", query, key).max() / math.sqrt(key.shape[-1])

    growth = (1, 3, 10)
    free, normed = (np.array([largest(n, qk_norm=on) for n in growth]) for on in (False, True))
    table = {"weights ×": growth, "plain": free, "QK-norm": normed, "cap of 50": SoftCap(50)(free)}
    return table, f"Left alone it reaches {free[-1]:.0f}, where a softmax has no gradient to give."


def output_gate() -> Result:
    """All the logits of the gate are set to one number. How large is attention's result?"""
    attend = layer(attention_gate=True).self_attention
    x, mask, logits, sizes = noise(1, 8, 64), np.zeros((1, 1, 1, 8), bool), (5, 0, -5), []
    for logit in logits:
        attend.gate.weight[:], attend.gate.bias = 0, logit
        sizes.append(size(attend(x, x, mask)))
    table = {"gate's logits": logits, "result": sizes}
    return table, f"The weights still sum to 1, but a shut gate passes {sizes[2] / sizes[0]:.1%}."


def sinks() -> Result:
    """All of a query's 8 scores fall, as when no key suits it. What do its weights sum to?"""
    levels, mask = (5, 0, -5, -10), np.zeros((1, 1, 1, 8), bool)
    rules = masked_softmax, layer(attention_sinks=True).self_attention.kernel.sinks
    plain, sunk = ([f(noise(1, 8, 1, 8) + n, mask).sum(-1).mean() for n in levels] for f in rules)
    table = {"scores near": levels, "softmax": plain, "with a sink": sunk}
    return table, f"A softmax spends it all. With a sink, keys that score -5 get {sunk[2]:.0%}."


def gated_feed_forward() -> Result:
    """A feed-forward's input grows. How large is its result?"""
    kinds: list[dict[str, object]] = [{"gated_feed_forward": False}, {}, {"gate_limit": 7.0}]
    x = noise(1, 8, WIDTH)
    plain, gated, held = ([size(layer(**k).feed_forward(n * x)) for n in GROWTH] for k in kinds)
    table = {"input ×": GROWTH, "plain": plain, "gated": gated, "gated and clamped at 7": held}
    return table, f"A gate multiplies, so a tenfold input grows it {gated[2] / gated[1]:.0f}-fold."


def experts() -> Result:
    """Similar tokens each choose 2 of 8 experts. A balancing loss trains the router's bias, or a
    selection bias is nudged towards idle experts. What percentage goes to each expert?"""
    mixture, real = layer(num_experts=8).feed_forward, np.ones((1, 512), bool)
    logits = mixture.router(noise(1, 512, WIDTH) + 1.5 * noise(WIDTH, seed=1))
    scores, learned, nudged = mixture.routing.scores(logits), np.zeros(8), np.zeros(8)
    for _ in range(120):  # NumPy has no gradients, so the loss's are finite differences
        choices, steps = count_choices(logits + learned, real, 2), 1e-6 * np.eye(9, 8)
        *moved, still = (balancing_loss(logits + learned + x, real, choices, 2) for x in steps)
        learned -= np.subtract(moved, still) / 1e-6
        nudged -= 0.003 * np.sign(count_choices(scores + nudged, real, 2) - 128)
    rankings = logits, logits + learned, scores + nudged
    none, loss, bias = (100 * count_choices(x, real, 2) / 1024 for x in rankings)
    table = {"expert": range(8), "unbalanced": none, "balancing loss": loss, "selection bias": bias}
    return table, f"The busiest has {none.max():.0f}%, or {max(*loss, *bias):.0f}% once balanced."


def routing() -> Result:
    """A token takes 6 of 32 experts, which lie on 8 machines. How many does it visit?"""
    limits, fields = (8, 4, 2), {"num_experts": 32, "experts_per_token": 6, "expert_groups": 8}
    rules = [layer(groups_per_token=n, d_expert=8, **fields).feed_forward.routing for n in limits]
    visits = [rule(noise(1, 512, 32)).reshape(-1, 8, 4).any(-1).sum(-1).mean() for rule in rules]
    table = {"groups allowed": limits, "groups visited": visits}
    return table, f"A limit cuts the visits from {visits[0]:.1f} to {visits[-1]:.1f} a token."


def shared_expert() -> Result:
    """One expert at a time is silenced. For how many of 32 tokens does the result change?"""
    names, fields = ("experts.0", "experts.1", "shared"), {"num_experts": 8, "d_shared_expert": 32}
    whole = lab.traced("feed_forward", small(**fields))
    cut = [lab.traced("feed_forward", small((f"{x}.output.weight",), 0, **fields)) for x in names]
    counts = [(x != whole).any(axis=-1).sum() for x in cut]
    table = {"silenced": names, "tokens changed": counts}
    return table, f"The shared one serves all {counts[-1]}, so it can hold what is common."


def sandwich_norm() -> Result:
    """A feed-forward's weights grow, as they may in training. How large is the layer's result?"""
    places = [{}, {"sandwich_norm": True}, {"norm_first": False, "norm_after_sublayer": True}]
    models = [[small(("forward.output.weight",), n, **x) for n in GROWTH] for x in places]
    before, both, after = ([size(lab.traced("", model)) for model in row] for row in models)
    table = {"weights ×": GROWTH, "norm before": before, "on both sides": both, "after": after}
    return table, f"A norm after it holds the result at {after[2]:.1f}, and not {before[2]:.0f}."


def parallel_sublayers() -> Result:
    """Attention is silenced. How far does the result of the same layer's feed-forward move?"""
    grown = ("attention.output.weight",)
    models = [[small(grown, n, parallel_sublayers=on) for n in (0, 1)] for on in (False, True)]
    gaps = [size(lab.traced("feed_forward", a) - lab.traced("feed_forward", b)) for a, b in models]
    table = {"sublayers": ["in turn", "parallel"], "difference": gaps}
    return table, f"In parallel it moves by {gaps[1]:.0f}, so it need not wait for attention."


def task_heads() -> Result:
    """Each of six tokens is replaced in turn. How many does each position's state notice?"""
    runs = small(num_encoder_layers=1).encode, lambda ids: small()(tgt=ids)
    encoder, decoder = (np.sum([lab.moved(run, n) > 0 for n in range(6)], 0) for run in runs)
    table = {"position": range(6), "encoder": encoder, "decoder": decoder}
    return table, f"Only a decoder's last state notices all {decoder[-1]}, so its head reads that."


# These are best seen beside their alternatives, in one table.
latent_attention = window = grouped_queries
soft_caps, clamped_feed_forward, norm_after = qk_norm, gated_feed_forward, sandwich_norm
