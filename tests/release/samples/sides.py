"""An original and its ports, for `diff`. The stored capture holds this file's lines."""

import numpy as np

W = np.cos(np.arange(16.0)).reshape(4, 4)
TABLE = np.sin(np.arange(40.0) ** 2).reshape(10, 4)


def original(x):
    hidden = np.tanh(x @ W)
    return hidden @ W + x


def right(x):
    return x + np.tanh(x @ W) @ W


def transposed(x):
    hidden = np.tanh(x @ W)
    return hidden @ W.T + x


def full(ids):
    return np.cumsum(TABLE[ids], axis=1) @ TABLE.T


def step(ids, cache):
    sums = np.cumsum(TABLE[ids], axis=1) + (0 if cache is None else cache)
    return sums @ TABLE.T, sums[:, -1:]


def forgetful_step(ids, cache):
    return step(ids, None)
