"""A small Llama with a window and experts as options, as a NumPy function of a port's shape."""

import numpy as np

RANDOM = np.random.default_rng(0)
VOCABULARY, WIDTH, HEADS, KEY_HEADS, SIZE, EXPERTS = 53, 24, 6, 2, 8, 5
SHAPES = {
    "q": (WIDTH, HEADS * SIZE),
    "k": (WIDTH, KEY_HEADS * SIZE),
    "v": (WIDTH, KEY_HEADS * SIZE),
    "o": (HEADS * SIZE, WIDTH),
    "router": (WIDTH, EXPERTS),
    "up": (EXPERTS, WIDTH, 20),
    "down": (EXPERTS, 20, WIDTH),
}
TABLE = RANDOM.standard_normal((VOCABULARY, WIDTH), np.float32)
LAYERS = [
    {k: RANDOM.standard_normal(s, np.float32) / s[-2] ** 0.5 for k, s in SHAPES.items()}
    for _ in range(2)
]
IDS = RANDOM.integers(1, VOCABULARY, (2, 9))


def norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def rotate(x, base, neighbours, start):
    rates = base ** -(np.arange(SIZE // 2, dtype=np.float32) * 2 / SIZE)
    angles = np.arange(x.shape[-2], dtype=np.float32)[:, None] * rates * start
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = (x[..., ::2], x[..., 1::2]) if neighbours else np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama(base=100.0, neighbours=False, speed=1, tiled="", gain=1, keep=lambda name, x: None):
    def attention(x, w):
        q, k, v = ((x @ w[n]).reshape(*x.shape[:2], -1, SIZE).swapaxes(1, 2) for n in "qkv")
        q, k = (rotate(part, base, neighbours, speed) for part in (q, k))
        keep("Qcur", q)
        k = np.tile(k, (1, 3, 1, 1)) if "k" in tiled else np.repeat(k, 3, 1)
        v = np.tile(v, (1, 3, 1, 1)) if "v" in tiled else np.repeat(v, 3, 1)
        scores = np.where(np.tri(x.shape[1], dtype=bool), q @ k.swapaxes(2, 3) / SIZE**0.5, -1e9)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        heads = shares / shares.sum(-1, keepdims=True) @ v
        return heads.swapaxes(1, 2).reshape(*x.shape[:2], -1) @ w["o"]

    def experts(x, w, gain):
        votes = x @ w["router"]
        chosen = np.argsort(-votes)[..., :2]
        hidden = np.tanh(gain * np.einsum("bld,blkdh->blkh", x, w["up"][chosen]))
        return np.einsum("blkh,blkhd->bld", hidden, w["down"][chosen])

    def forward(ids):
        x = TABLE[ids]
        for number, w in enumerate(LAYERS):
            x = x + attention(norm(x), w)
            keep("ffn_inp", x)
            x = x + experts(norm(x), w, gain if number else 1)
            keep("l_out", x)
        return norm(x) @ TABLE.T

    return forward
