"""Experiments on the newer norms, positions, feed-forwards and layers."""

import math

import numpy as np

from impl_numpy.modern.rotary import Rotary
from triptych.course import apparatus as lab
from triptych.course.apparatus import TOKENS, WIDTH, Result, layer, noise, size, small

GROWTH = (1, 10, 100)


def rms_norm() -> Result:
    """A norm's input is scaled or shifted. How far does its output move?"""
    x, norms = noise(8, WIDTH), [layer(norm=kind).feed_forward_norm for kind in ("layer", "rms")]
    old, new = ([round(size(f(y) - f(x)), 4) for y in (100 * x, x + 1)] for f in norms)
    table = {"input": ["× 100", "+ 1"], "LayerNorm": old, "RMSNorm": new}
    return (
        table,
        f"Both undo a scale. RMSNorm does not centre: a shift moves it {new[1]:.2f}.",
    )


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
    return table, f"The future mask alone tells a second layer the order: it moves {gaps[1]:.2f}."


def relative_bias() -> Result:
    """How many different biases does a decoder's head have for each range of distances?"""
    bias = layer(positions="relative").self_attention.kernel.relative_bias
    ranges = [(0, 16), (16, 32), (32, 128), (128, 4096)]
    counts = [len(np.unique(bias(np.arange(*ends)[None, None])[0, 0])) for ends in ranges]
    table = {"distances": [f"{a} to {b - 1}" for a, b in ranges], "biases": counts}
    return table, f"The nearest {counts[0]} have a bias each, and all the far ones share."


def gated_feed_forward() -> Result:
    """A feed-forward's input grows. How large is its result?"""
    x, kinds = noise(1, 8, WIDTH), ({"gated_feed_forward": False}, {}, {"gate_limit": 7.0})
    plain, gated, held = ([size(layer(**k).feed_forward(n * x)) for n in GROWTH] for k in kinds)
    table = {"input ×": GROWTH, "plain": plain, "gated": gated, "gated and clamped at 7": held}
    return table, f"A gate multiplies features, so it reaches {gated[2]:,.0f} unless it is clamped."


def experts() -> Result:
    """Tokens that are much alike each choose 2 of 8 experts. What percentage goes to each, as the
    router starts, and after 200 steps of either way of balancing?"""
    x = noise(1, 512, WIDTH) + noise(WIDTH, seed=1)
    fresh, taught, nudged = (layer(num_experts=8, selection_bias=True).feed_forward for _ in "123")

    def load(mixture: lab.Module) -> lab.Values:
        return (mixture.routing(mixture.router(x)) > 0).mean(axis=(0, 1)) / 2

    for _ in range(200):
        shares, p = load(taught), taught.routing.scores(taught.router(x))[0]
        # Down the gradient of the balancing loss, Σ share_e mean(p_e).
        taught.router.weight -= x[0].T @ (p * (shares - p @ shares[:, None])) / len(p)
        nudged.routing.selection_bias -= 0.003 * np.sign(load(nudged) - 1 / 8)
    none, loss, bias = (100 * load(mixture) for mixture in (fresh, taught, nudged))
    table = {"expert": range(8), "unbalanced": none, "balancing loss": loss, "selection bias": bias}
    return table, f"The busiest has {none.max():.0f}%, and at most {max(*loss, *bias):.0f}% after."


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
    places = {}, {"sandwich_norm": True}, {"norm_first": False, "norm_after_sublayer": True}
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
    both = small(num_encoder_layers=1)
    runs = both.encode, lambda ids: both(TOKENS[:, :1], ids)
    encoder, decoder = (sum(lab.moved(run, n) > 0 for n in range(6)) for run in runs)
    table = {"position": range(6), "encoder": encoder, "decoder": decoder}
    return table, f"A decoder's first state has seen {decoder[0]}, so its head must read the last."


clamped_feed_forward, norm_after = gated_feed_forward, sandwich_norm
