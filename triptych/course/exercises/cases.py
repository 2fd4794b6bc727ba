"""What each exercise is tried on, simplest first. The NumPy implementation gives the answers."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from impl_numpy import Transformer, create_future_mask, embeddings
from impl_numpy.attention import masked_softmax, scaled_dot_product_attention
from impl_numpy.cache import Cache
from impl_numpy.modern.rotary import Rotary
from triptych.course.apparatus import ONE_LAYER, TOKENS, layer, noise, small, weights_of


class Case(NamedTuple):
    about: str
    reference: Callable[[Any], np.ndarray]  # takes the first argument, and knows the others
    arguments: tuple[Any, ...]
    call: Callable[..., object] = operator.call  # how the learner's function is given them


X = np.round(noise(2, 5, 64) * 4096) / 4096  # float32 holds these exactly, even near 1000
SOURCE, IDS = noise(2, 7, 64, seed=1), TOKENS[0, :128].reshape(2, 64)
PADDING = (np.arange(7) >= np.array([[7], [3]]))[:, None, None]
IN_ORDER, SCATTERED = np.arange(5), np.array([30, 31, 2, 63, 9])
SOFTMAX = partial(masked_softmax, mask=np.array(False))
PAPER = {"norm": "layer", "norm_first": False, "positions": "none", "activation": "relu"}
PAPER |= {"gated_feed_forward": False, "feed_forward_bias": True}
LLAMA = {"num_decoder_layers": 2, "num_kv_heads": 2, "head_size": 6, "tie_embeddings": "none"}
LLAMA |= {"layer_norm_eps": 0.01, "rotary_base": 50.0}


def softmax() -> Iterator[Case]:
    scores = {"one row": X[0, 0], "a batch": X, "scores near 1000": X + 1000}
    scores["rows that are far apart"] = X + np.array([500, -500])[:, None, None]
    for about, x in scores.items():
        yield Case(about, SOFTMAX, (x,))


def future_mask() -> Iterator[Case]:
    for queries, keys in (4, 4), (1, 5), (3, 7):
        last_rows = partial(lambda mask, n: mask[0, 0, -n:], create_future_mask(keys))
        yield Case(f"queries={queries} and keys={keys}", last_rows, (queries, keys))


def attention() -> Iterator[Case]:
    query, (key, value) = noise(2, 5, 3, 8), noise(2, 2, 7, 3, 8, seed=1)
    for about, keys, mask in [
        ("no hidden key", key, PADDING & False),
        ("padding", key, PADDING),
        ("a mask of (queries, keys) alone", key, create_future_mask(7)[0, 0, 2:]),
        ("a mask for each head", key, noise(2, 3, 5, 7) > 1),
        ("scores of about 100", key * 50, PADDING),
        ("huge scores at the hidden keys", key * np.where(PADDING, 1e6, 1).swapaxes(1, 3), PADDING),
        ("a query that sees no key", key, PADDING | (np.arange(5) == 1)[:, None]),
    ]:
        attend = partial(scaled_dot_product_attention, key=keys, value=value, mask=mask)
        yield Case(about, partial(lambda f, q: f(q)[0], attend), (query, keys, value, mask))


def multi_head_attention() -> Iterator[Case]:
    for about, heads in ("one head", 1), ("four heads", 4):
        part = layer(positions="none", num_heads=heads, num_kv_heads=heads).self_attention
        arguments = X, SOURCE, PADDING, weights_of(part), part.d_head
        yield Case(about, partial(part, source=SOURCE, mask=PADDING), arguments)


def sinusoids() -> Iterator[Case]:
    for positions, width in (IN_ORDER, 8), (SCATTERED, 20):
        waves = partial(embeddings.sinusoids, config=ONE_LAYER.replace(d_model=width, head_size=8))
        yield Case(f"the positions {positions}", waves, (positions, width))


def _norm(kind: str) -> Iterator[Case]:
    inputs = [("vectors", X, 1e-5), ("vectors about as small as √eps", X / 30, 1e-3)]
    for about, x, eps in [*inputs, ("vectors with a mean of 100", X + 100, 1e-5)]:
        norm = layer(norm=kind, layer_norm_eps=eps).feed_forward_norm
        yield Case(about, norm, (x, norm.weight, *([norm.bias] if kind == "layer" else []), eps))


def _feed_forward(**fields: object) -> Iterator[Case]:
    part = layer(**fields).feed_forward
    for about, x in ("a batch", X), ("one large token", X[:1, :1] * 20):
        yield Case(about, part, (x, weights_of(part)))


def encoder_layer() -> Iterator[Case]:
    for heads, eps in (4, 0.01), (8, 0.1):
        fields = PAPER | {"num_heads": heads, "num_kv_heads": heads, "layer_norm_eps": eps}
        part, mask = small(num_encoder_layers=1, **fields).encoder.layers[0], PADDING[..., :5]
        run, about = partial(part, mask=mask, positions=IN_ORDER[None]), f"{heads} heads, {eps=}"
        yield Case(f"{about} and padding", run, (X, mask, weights_of(part), 64 // heads, eps))


def rotate() -> Iterator[Case]:
    for at, base, d_head in (IN_ORDER, 10000.0, 8), (SCATTERED, 10000.0, 8), (IN_ORDER, 50.0, 6):
        turn = Rotary(ONE_LAYER.replace(rotary_base=base, head_size=d_head))
        about, x = f"the positions {at} and a base of {base:g}", noise(2, 5, 3, d_head)
        yield Case(about, partial(turn, positions=at[None]), (x, at, base))


def mixture_of_experts() -> Iterator[Case]:
    for n in (4, 2, 1):
        part = layer(num_experts=4, experts_per_token=n).feed_forward
        part.routing.scores = SOFTMAX  # `diff` cannot see into SciPy's
        yield Case(f"{n} of 4 experts a token", part, (X, weights_of(part), n))


def grouped_attention() -> Iterator[Case]:
    for n, d_head, base in (8, 8, 10000.0), (1, 6, 50.0), (2, 6, 50.0):
        part = layer(num_kv_heads=n, head_size=d_head, rotary_base=base).self_attention
        run = partial(lambda f, x: f(x, x, create_future_mask(5), IN_ORDER[None]), part)
        yield Case(f"8 query heads and {n} for keys", run, (X, weights_of(part), d_head, base))


def _arguments(model: Transformer, ids: np.ndarray) -> tuple[Any, ...]:
    weights = weights_of(model.decoder) | {"output": weights_of(model.output)}
    config, weights["tokens"] = model.config, weights.pop("embedding")["tokens"]
    return ids, weights, config.d_head, config.rotary_base, config.layer_norm_eps


def decoder() -> Iterator[Case]:
    for about, fields in ("one layer", {"tie_embeddings": "none"}), ("two layers", LLAMA):
        model = small(**fields)
        yield Case(about, partial(model, None), _arguments(model, IDS[:, :5]))


def cached_decoder() -> Iterator[Case]:
    """Only a cache that is really read still shows the weights that it was filled with."""
    model, other = small(**LLAMA), small(("key.weight", "value.weight"), 2, **LLAMA)
    for about, ends, first in [
        ("an empty cache", (0, 5), model),
        ("single ids after the first five", (0, 5, 6, 7), model),
        ("59 ids after the first five", (0, 5, 64), model),
        ("a cache that was filled with other weights, to see that it is read", (0, 5, 6), other),
    ]:
        arguments = *_arguments(model, IDS), _arguments(first, IDS)[1]
        yield Case(about, partial(_ours, ends, first, model), arguments, partial(_theirs, ends))


def _ours(ends: tuple[int, ...], first: Transformer, then: Transformer, ids: Any) -> np.ndarray:
    cache = Cache(first, room=64)
    for start, end in pairwise(ends):
        mask, positions = create_future_mask(end)[:, :, start:], np.arange(start, end)[None]
        logits, cache.model = cache.step(ids[:, start:end], positions, mask, end - start), then
    return logits


def _theirs(ends: tuple[int, ...], step: Any, ids: Any, weights: Any, *rest: Any) -> object:
    (*sizes, first), cache = rest, None
    for start, end in pairwise(ends):
        result = step(ids[:, start:end], cache, weights if start else first, *sizes)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("it must return the logits and the cache")
        logits, cache = result
    return logits


layer_norm, rms_norm = partial(_norm, "layer"), partial(_norm, "rms")
feed_forward, gated_feed_forward = partial(_feed_forward, **PAPER), _feed_forward
