"""Four first attempts at a part of a Transformer. Each runs, and each has one mistake.

Mend a part until `triptych check` agrees. docs/learn.md has the commands.

triptych check examples/exercises.py:with_my_mask
"""

import functools

import numpy as np

import impl_numpy
import triptych


def future_mask(size):
    """Exercise 1: (queries, keys), True where the key comes after the query."""
    return np.triu(np.ones((size, size), dtype=bool), k=2)


def attention(query, key, value, hidden):
    """Exercise 2: the paper's equation 1. Each array is (batch, heads, len, d_head)."""
    scores = query @ key.swapaxes(-1, -2)
    scores = np.where(hidden, -1e9, scores)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ value


def layer_norm(x, gain, bias):
    """Exercise 3: give each token's vector mean 0 and variance 1, then scale and shift it."""
    variance = x.var(axis=-1, keepdims=True, ddof=1)
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(variance + 1e-5) * gain + bias


def rotate(x, positions):
    """Exercise 4: turn dimension i of a head with dimension i + d_head / 2, by its own angle."""
    a, b = np.split(x, 2, axis=-1)
    angles = positions[..., None, None] / 10000 ** (np.arange(a.shape[-1]) / a.shape[-1])
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos + b * sin, b * cos - a * sin], axis=-1)


# The rest is right. Each function runs the NumPy model with one of your parts in it.


def require_tiny(config, **settings):
    """Another model could hide a mistake, as one that never rotates hides a wrong rotation."""
    varied_by_check = ("src_pad_id", "tgt_pad_id", "dropout", "num_decoder_layers")
    meant = triptych.load_config("tiny", **settings)
    if config != meant.replace(**{field: getattr(config, field) for field in varied_by_check}):
        options = " ".join(f"--set {field}={value}" for field, value in settings.items())
        raise ValueError(f"this exercise is marked with {options or 'no --set'}, on the model tiny")


def with_my_mask(config, weights, src, tgt):
    require_tiny(config)
    model = impl_numpy.Transformer.from_weights(config, weights)
    src_mask = impl_numpy.create_padding_mask(src, config.src_pad_id)
    mask = impl_numpy.create_padding_mask(tgt, config.tgt_pad_id) | future_mask(tgt.shape[1])
    positions = np.arange(tgt.shape[1])[None]
    return model.predict(model.decoder(tgt, mask, positions, model.encode(src), src_mask))


def with_my_attention(config, weights, src, tgt):
    def kernel(query, key, value, mask, *positions):
        heads_first = (x.swapaxes(1, 2) for x in (query, key, value))
        return attention(*heads_first, mask).swapaxes(1, 2), None

    require_tiny(config)
    return run(config, weights, src, tgt, "kernel", lambda _: kernel)


def with_my_norm(config, weights, src, tgt):
    def norm(ours):
        return functools.partial(layer_norm, gain=ours.weight, bias=ours.bias)

    require_tiny(config)
    return run(config, weights, src, tgt, "norm", norm)


def with_my_rotation(config, weights, src, tgt):
    require_tiny(config, positions="rotary_halves")
    return run(config, weights, src, tgt, "rotary", lambda _: rotate)


def run(config, weights, src, tgt, kind, replacement):
    model = impl_numpy.Transformer.from_weights(config, weights)
    for _, module in list(model.named_modules()):
        for name, part in list(vars(module).items()):
            if name.endswith(kind) and callable(part):
                setattr(module, name, replacement(part))
    return model(src, tgt)


if __name__ == "__main__":
    print(triptych.check(with_my_mask, triptych.load_config("tiny")))
