"""Check a port that is a function. This one has a mistake: can you see it?

triptych check examples/check_function.py:forward --set num_decoder_layers=0
"""

import numpy as np

import triptych


def forward(config, weights, src, tgt):
    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attention(name, x):
        q, k, v = (
            linear(f"{name}.{part}", x).reshape(*src.shape, config.num_heads, -1)
            for part in ("query", "key", "value")
        )
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / config.d_model**0.5
        scores = np.where((src == config.src_pad_id)[:, None, None], -1e9, scores)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        return linear(f"{name}.output", np.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape))

    d = config.d_model
    angles = np.arange(src.shape[1])[:, None] / 10000 ** (np.arange(0, d, 2) / d)
    waves = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, d)
    x = weights["encoder.embedding.tokens.weight"][src] * d**0.5 + waves
    steps = {"encoder.embedding": x}  # optional: with them, the check says where it first differs
    for index in range(config.num_encoder_layers):
        layer = f"encoder.layers.{index}"
        y = steps[f"{layer}.self_attention"] = attention(f"{layer}.self_attention", x)
        x = norm(f"{layer}.self_attention_norm", x + y)
        hidden = np.maximum(linear(f"{layer}.feed_forward.hidden", x), 0)
        x = norm(f"{layer}.feed_forward_norm", x + linear(f"{layer}.feed_forward.output", hidden))
    return steps | {"output": x}


if __name__ == "__main__":
    print(triptych.check(forward, triptych.load_config("tiny", num_decoder_layers=0)))
