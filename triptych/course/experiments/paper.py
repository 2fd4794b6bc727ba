"""Experiments on the parts of the 2017 paper."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from scipy.special import softmax

from impl_numpy import count_parameters, create_future_mask
from impl_numpy.attention import scaled_dot_product_attention
from impl_numpy.cache import Cache
from impl_numpy.layers import ACTIVATIONS
from impl_numpy.primitives import unchanged
from triptych.course import apparatus as lab
from triptych.course.apparatus import TOKENS, WIDTH, Result, noise, size, small


def masks() -> Result:
    """The token at position 3 is replaced. How far does a decoder's state move at each position?"""
    run = partial(small().decoder, positions=np.arange(6)[None], memory=None, src_mask=None)
    future = create_future_mask(6)
    masked, bare = (lab.moved(partial(run, mask=x), 3) for x in (future, np.zeros_like(future)))
    table = {"position": range(6), "future mask": masked, "no mask": bare}
    return table, f"Unmasked, position 2 moves by {bare[2]:.2f}: it sees what it is to predict."


def positions() -> Result:
    """An encoder reads a text forwards and backwards. How much does a token's state differ?"""
    kinds, ids = ("none", "sinusoidal", "learned"), TOKENS[:, :8]
    models = [small(num_encoder_layers=1, positions=kind) for kind in kinds]
    gaps = [size(x.encode(ids) - x.encode(ids[:, ::-1])[:, ::-1]) for x in models]
    table = {"positions": kinds, "difference": gaps}
    return table, f"Without positions the difference is {gaps[0]:.2f}: it cannot tell the order."


def attention() -> Result:
    """Random queries attend to 32 random keys. How large is a query's largest weight?"""

    def largest(d_head: int, factor: float) -> float:
        query, key, value = noise(3, 1, 32, 4, d_head)
        mask = np.zeros((1, 1, 1, 32), bool)
        return scaled_dot_product_attention(query * factor, key, value, mask)[1].max(-1).mean()

    widths = (4, 32, 256)
    scaled, bare = ([largest(d, d**power) for d in widths] for power in (0, 0.5))
    table = {"d_head": widths, "divided by √d_head": scaled, "not divided": bare}
    return table, f"Unscaled, a wide head gives one key {bare[-1]:.0%} before any training."


def feed_forward() -> Result:
    """A feed-forward's second matrix is fitted to give |x|. How much does the best fit miss?"""
    x, missed = noise(1, 2000, 4), {}
    hidden = lab.layer(d_model=4, head_size=8).feed_forward.hidden(x)[0]
    for name, activation in {"none": unchanged, **ACTIVATIONS}.items():
        inputs, wanted = np.column_stack([activation(hidden), np.ones(2000)]), abs(x[0, :, 0])
        missed[name] = (inputs @ np.linalg.lstsq(inputs, wanted)[0] - wanted).var() / wanted.var()
    table = {"activation": missed.keys(), "share of the variance": missed.values()}
    return table, f"With no activation, two matrices are one, and miss {missed['none']:.0%}."


def norms() -> Result:
    """A vector passes through 32 feed-forward sublayers. How large is it on the way?"""
    plain = small(num_decoder_layers=32, norm="layer", gated_feed_forward=False, activation="relu")
    stack: list[Any] = plain.decoder.layers
    x = noise(1, 8, WIDTH)
    bare = accumulate(stack, lambda x, f: x + f.feed_forward(x), initial=x)
    normed = accumulate(stack, lambda x, f: f.feed_forward_norm(x + f.feed_forward(x)), initial=x)
    wild, tame = ([*map(size, states)][::8] for states in (bare, normed))
    table = {"sublayers": range(0, 33, 8), "with norms": tame, "without": wild}
    return table, f"Without norms it grows {wild[-1] / wild[0]:.0f}-fold."


def layers() -> Result:
    """Tokens pass through attention four times. How much do they still differ from each other?"""
    stack = [vars(x)["self_attention"] for x in small(num_decoder_layers=4).decoder.layers]
    x, mask = noise(1, 16, WIDTH), np.zeros((1, 1, 1, 16), bool)
    summed = accumulate(stack, lambda x, attend: x + attend(x, x, mask), initial=x)
    bare = accumulate(stack, lambda x, attend: attend(x, x, mask), initial=x)
    kept, lost = ([size(x - x.mean(axis=1)) / size(x) for x in xs] for xs in (summed, bare))
    table = {"layers": range(5), "x + Attention(x)": kept, "Attention(x)": lost}
    return table, f"Attention averages. Without the residual sum, {lost[2]:.0%} is left after two."


def model() -> Result:
    """Token 3 of the source or of the target is replaced. Which positions' logits move?"""
    both, ids = small(num_encoder_layers=1), TOKENS[:, :6]
    source, target = lab.moved(partial(both, tgt=ids), 3), lab.moved(partial(both, ids), 3)
    table = {"target position": range(6), "source changed": source, "target changed": target}
    return table, f"The source moves all {(source > 0).sum()}, and the target no earlier position."


def counting() -> Result:
    """One size of the paper's layer is doubled. How many parameters has the layer then?"""
    paper = lab.load_config("encoder", num_encoder_layers=1)
    doubled = ("num_heads", "d_ff", "d_model")
    configs = [paper, *(paper.replace(**{name: 2 * getattr(paper, name)}) for name in doubled)]
    counts = [x.total - x.embedding for x in map(count_parameters, configs)]
    table = {"doubled": ["nothing", *doubled], "parameters": counts}
    return table, f"More heads add {counts[1] - counts[0]} parameters: they cut the matrices finer."


def cache() -> Result:
    """A text grows a token at a time. For how many positions is the model computed, in all?"""
    decoder, lengths = small(), (4, 16, 64)
    kept, wholes, steps = Cache(decoder, room=64), [], []
    for n in range(64):
        mask = np.zeros((1, 1, 1, n + 1), bool)
        wholes.append(decoder(tgt=TOKENS[:, : n + 1])[0])
        steps.append(kept.step(TOKENS[:, [n]], np.array([[n]]), mask, last=n + 1)[0])
    less, more = ([len(np.vstack(logits[:n])) for n in lengths] for logits in (steps, wholes))
    table = {"length": lengths, "with a cache": less, "without": more}
    gap = abs(np.vstack(steps) - wholes[-1]).max()
    return table, f"That is {more[-1] / less[-1]} times less work. The logits differ by {gap:.6f}."


def training_step() -> Result:
    """An output layer learns eight tokens by gradient descent. What probability do they get?"""
    states, right = noise(8, WIDTH), np.eye(100)[TOKENS[0, :8]]

    def confidence(steps: int, smoothing: float) -> float:
        weight, wanted = np.zeros((WIDTH, 100)), (1 - smoothing) * right + smoothing / 100
        for _ in range(steps):  # the loss's gradient at the logits is softmax - wanted
            weight -= 0.1 * states.T @ (softmax(states @ weight, axis=-1) - wanted)
        return softmax(states @ weight, axis=-1)[right == 1].mean()

    steps = (0, 10, 100, 1000)
    plain, smooth = ([confidence(n, smoothing) for n in steps] for smoothing in (0, 0.1))
    table = {"steps": steps, "plain loss": plain, "smoothed by 0.1": smooth}
    return table, f"Smoothing stops the model at {smooth[-1]:.0%}, short of certainty."
