"""A decoder of today's kind with faults to order. It shares no code with the search."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy import ndarray
from scipy.special import softmax

import triptych
from triptych import TransformerConfig
from triptych.verify.check.port import Forward
from triptych_specs.weights import Weights

LLAMA = triptych.load_config(
    "tiny",
    num_encoder_layers=0,
    num_decoder_layers=2,
    tgt_pad_id=None,
    head_size=8,
    num_kv_heads=2,
    positions="rotary_halves",
    rotary_base=100000.0,
    norm="rms",
    norm_first=True,
    final_norm=True,
    scale_embeddings=False,
    activation="silu",
    gated_feed_forward=True,
    attention_bias=False,
    feed_forward_bias=False,
    output_bias=False,
)
_LINEAR = {"rotary_scaling": "linear", "rotary_factor": 4.0}
_RELATIVE = {"positions": "relative"}

# Each fault: its cause, and the fields that give LLAMA the part in which it lies.
FAULTS: dict[str, tuple[str, dict[str, Any]]] = {
    "RMSNorm eps 1e-6": ("layer-norm-eps", {}),
    "neighbours paired": ("rotary", {}),
    "base 10000": ("rotary", {}),
    "base 25000": ("rotary", {}),
    "whole head rotated": ("rotary", {"rotary_fraction": 0.5}),
    "rotated backwards": ("rotary", {}),
    "scaling ignored": ("rotary", _LINEAR),
    "YaRN's factor left out": ("rotary", {"rotary_magnitude": 1.14}),
    "positions in bfloat16": ("rotary", {"max_len": 320}),
    "values rotated": ("rotary", {}),
    "key heads tiled": ("grouped-queries", {}),
    "LayerNorm for RMSNorm": ("norm-kind", {}),
    "gain of 1 + w": ("norm-kind", {}),
    "gate and up swapped": ("gate", {}),
    "no gate": ("gate", {}),
    "no window": ("window", {"window": 4}),
    "window one too wide": ("window", {"window": 4}),
    "window in every layer": ("window", {"window": 4, "window_pattern": "wf"}),
    "window of 40 added": ("window", {}),
    "no cap on the scores": ("soft-cap", {"attention_cap": 50.0}),
    "cap before the scale": ("soft-cap", {"attention_cap": 50.0}),
    "no cap on the logits": ("soft-cap", {"logit_cap": 30.0}),
    "no QK-norm": ("qk-norm", {"qk_norm": True}),
    "QK-norm after the rotation": ("qk-norm", {"qk_norm": True}),
    "bias in the first layer only": ("relative-bias", _RELATIVE),
    "distance one too large": ("relative-bias", _RELATIVE),
    "shares not rescaled": ("routing", {"num_experts": 4}),
    "one expert too many": ("routing", {"num_experts": 4}),
    "no embedding norm": ("embedding-norm", {"embedding_norm": True}),
    "logits unscaled": ("logit-scale", {"logit_scale": 0.25}),
}


def config_for(*faults: str) -> TransformerConfig:
    return LLAMA.replace(**{k: v for fault in faults for k, v in FAULTS[fault][1].items()})


def port(*faults: str) -> Forward:
    assert set(faults) <= FAULTS.keys()
    return lambda config, weights, src, tgt: _Llama(config, weights, faults).run(tgt)


class _Llama:
    def __init__(self, config: TransformerConfig, weights: Weights, faults: Sequence[str]) -> None:
        self.config, self.weights, self.has = config, weights, faults.__contains__

    def pick(self, usual: Any, options: dict[str, Any]) -> Any:
        return next((value for fault, value in options.items() if self.has(fault)), usual)

    def dense(self, name: str, x: ndarray) -> ndarray:
        return x @ self.weights[f"{name}.weight"]

    def norm(self, name: str, x: ndarray) -> ndarray:
        x = x - x.mean(-1, keepdims=True) if self.has("LayerNorm for RMSNorm") else x
        eps = self.pick(self.config.layer_norm_eps, {"RMSNorm eps 1e-6": 1e-6})
        gain = self.weights[f"{name}.weight"] + self.has("gain of 1 + w")
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain

    def turn(self, x: ndarray) -> ndarray:
        """Each pair of a (batch, len, heads, d_head) array is a complex number."""
        config = self.config
        width = self.pick(config.d_rotary, {"whole head rotated": config.d_head})
        base = self.pick(config.rotary_base, {"base 10000": 1e4, "base 25000": 2.5e4})
        kind = self.pick(np.float64, {"positions in bfloat16": ml_dtypes.bfloat16})
        position = np.arange(x.shape[1], dtype=np.float32).astype(kind).astype(np.float64)
        position = position / self.pick(config.rotary_factor, {"scaling ignored": 1})
        angle = position[:, None, None] / base ** (np.arange(0, width, 2) / max(width, 1))
        radius = self.pick(config.rotary_magnitude or 1, {"YaRN's factor left out": 1})
        real, imaginary = slice(width // 2), slice(width // 2, width)
        if self.has("neighbours paired"):
            real, imaginary = slice(0, width, 2), slice(1, width, 2)
        turn = radius * np.exp(self.pick(1j, {"rotated backwards": -1j}) * angle)
        turned, x = (x[..., real] + 1j * x[..., imaginary]) * turn, x.copy()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    def bias(self, back: ndarray) -> ndarray:
        """For 32 buckets: 16 exact distances, then 16 that share the way to the farthest."""
        back = np.maximum(back + self.has("distance one too large"), 0)
        edges = 16 * (self.config.relative_max_distance / 16) ** (np.arange(16) / 16)
        rows = np.where(back < 16, back, 15 + np.searchsorted(edges, back, "right"))
        name = "decoder.layers.0.self_attention.kernel.relative_bias.weight"
        return np.moveaxis(self.weights[name][rows], -1, 0)

    def attention(self, name: str, x: ndarray, layer: int) -> ndarray:
        config, (batch, length, _) = self.config, x.shape
        q, k, v = (
            self.dense(f"{name}.{part}", x).reshape(batch, length, -1, config.d_head)
            for part in ("query", "key", "value")
        )
        is_late = self.has("QK-norm after the rotation")
        q, k = (self.turn(q), self.turn(k)) if is_late else (q, k)
        if config.qk_norm and not self.has("no QK-norm"):
            q, k = self.norm(f"{name}.query_norm", q), self.norm(f"{name}.key_norm", k)
        q, k = (q, k) if is_late else (self.turn(q), self.turn(k))
        v = self.turn(v) if self.has("values rotated") else v
        heads = np.arange(config.num_heads)
        shared = heads * config.kv_heads // config.num_heads
        shared = self.pick(shared, {"key heads tiled": heads % config.kv_heads})
        scores, root = np.einsum("bqhd,bkhd->bhqk", q, k[:, :, shared]), config.d_head**0.5
        if (cap := config.attention_cap) and not self.has("no cap on the scores"):
            cap *= self.pick(root, {"cap before the scale": 1})
            scores = cap * np.tanh(scores / cap)
        scores, back = scores / root, np.arange(length)[:, None] - np.arange(length)
        if config.positions == "relative" and not (
            layer and self.has("bias in the first layer only")
        ):
            scores = scores + self.bias(back)
        pattern = self.pick(config.window_pattern, {"window in every layer": "w"})
        window = config.window if pattern[layer % len(pattern)] == "w" else None
        window = window and window + self.has("window one too wide")
        window = self.pick(window, {"no window": None, "window of 40 added": 40}) or length
        shares = softmax(np.where((back < 0) | (back >= window), -np.inf, scores), axis=-1)
        y = np.einsum("bhqk,bkhd->bqhd", shares, v[:, :, shared])
        return self.dense(f"{name}.output", y.reshape(batch, length, -1))

    def swiglu(self, name: str, x: ndarray) -> ndarray:
        gate, up = self.dense(f"{name}.gate", x), self.dense(f"{name}.hidden", x)
        gate, up = self.pick((gate, up), {"gate and up swapped": (up, gate), "no gate": (up, 1)})
        return self.dense(f"{name}.output", gate * (1 + np.tanh(gate / 2)) / 2 * up)

    def feed_forward(self, name: str, x: ndarray) -> ndarray:
        if not self.config.num_experts:
            return self.swiglu(name, x)
        shares = softmax(self.dense(f"{name}.router", x), axis=-1)
        count = self.config.experts_per_token + self.has("one expert too many")
        shares = shares * (shares >= np.sort(shares)[..., -count, None])
        shares = shares / self.pick(shares.sum(-1, keepdims=True), {"shares not rescaled": 1})
        results = [self.swiglu(f"{name}.experts.{e}", x) for e in range(shares.shape[-1])]
        return np.einsum("ble,ebld->bld", shares, results)

    def run(self, ids: ndarray | None) -> ndarray:
        assert ids is not None
        x = self.weights["decoder.embedding.tokens.weight"][ids]
        if self.config.embedding_norm and not self.has("no embedding norm"):
            x = self.norm("decoder.embedding.norm", x)
        for index in range(self.config.num_decoder_layers):
            mixing, feeding = (
                f"decoder.layers.{index}.{s}" for s in ("self_attention", "feed_forward")
            )
            x = x + self.attention(mixing, self.norm(f"{mixing}_norm", x), index)
            x = x + self.feed_forward(feeding, self.norm(f"{feeding}_norm", x))
        logits = self.dense("output", self.norm("decoder.norm", x))
        logits = logits * self.pick(self.config.logit_scale, {"logits unscaled": 1})
        cap = self.pick(self.config.logit_cap, {"no cap on the logits": None})
        return cap * np.tanh(logits / cap) if cap else logits
