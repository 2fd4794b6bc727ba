"""A port with faults to order. It shares no code with the variants that the search tries."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from typing import Any

import ml_dtypes
import numpy as np
from numpy import ndarray
from scipy.special import erf, log_softmax, softmax

from triptych.verify.check.port import Forward
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.weights import Weights

# Each fault, and the cause that it should be reported as.
FAULTS = {
    "eps 1e-6": "layer-norm-eps",
    "eps 3e-4": "layer-norm-eps",
    "unbiased variance": "layer-norm-variance",
    "eps outside": "layer-norm-variance",
    "gelu": "activation",
    "silu": "activation",
    "tanh GELU for erf": "activation",
    "pre-norm": "norm-order",
    "final norm": "final-norm",
    "no residual": "residual",
    "no residual in one place": "residual",
    "no residual in the encoder's feed-forward": "residual",
    "no residual around self-attention": "residual",
    "residual after norm": "residual",
    "unscaled tokens": "embedding-scale",
    "tokens times d_model in the encoder": "embedding-scale",
    "sinusoid halves": "positions",
    "base 5000": "positions",
    "positions from 1": "positions",
    "no positions": "positions",
    "unscaled scores": "attention-scale",
    "scores over sqrt(d_model)": "attention-scale",
    "scores over 8": "attention-scale",
    "heads by reshape": "head-split",
    "merge by reshape": "head-split",
    "interleaved heads": "head-split",
    "softmax over queries": "softmax-axis",
    "cross-attention to itself": "cross-attention-source",
    "values from the decoder": "cross-attention-source",
    "masks tiled over the batch": "batch-mixing",
    "every output matrix transposed": "transposed-weight",
    "one query matrix transposed": "transposed-weight",
    "keys and values swapped": "swapped-weights",
    "two norms swapped": "swapped-weights",
    "no hidden bias": "missing-bias",
    "one value bias missing": "missing-bias",
    "first layer repeated": "shared-layers",
    "one gain ignored": "unused-weight",
    "one cross-attention skipped": "unused-weight",
    "no mask in cross-attention": "padding-mask",
    "source mask inverted": "padding-mask",
    "source mask added": "padding-mask",
    "pad id 1": "padding-mask",
    "pad id 0 always": "padding-mask",
    "no future mask": "future-mask",
    "future mask shifted": "future-mask",
    "future mask transposed": "future-mask",
    "fills with -inf": "masked-row-nan",
    "dropout": "nondeterministic",
    "float16": "low-precision",
    "bfloat16": "low-precision",
    "probabilities": "softmax-output",
    "log-probabilities": "softmax-output",
}
CHOICES = ("eps 1e-6", "gelu", "pre-norm", "final norm", "unscaled tokens", "sinusoid halves")
# Faults that the benchmark does not draw.
UNSCORED = (
    "cubic",
    "hides itself",
    "sees itself",
    "padded queries hidden",
    "no target padding mask",
    "target padding along queries",
    "relu at the end",
    "pre-norm in the encoder",
)


def port(*faults: str) -> Forward:
    assert set(faults) <= {*FAULTS, *UNSCORED}
    return lambda config, weights, src, tgt: Faulty(config, weights, faults).run(src, tgt)["output"]


def tracing_port(*faults: str) -> Forward:
    return lambda config, weights, src, tgt: Faulty(config, weights, faults).run(src, tgt)


class Faulty:
    def __init__(
        self,
        config: TransformerConfig,
        weights: Weights,
        faults: Sequence[str],
        seed: int | None = None,
    ) -> None:
        self.random = np.random.default_rng(seed)
        self.config, self.weights, self.faults = config, weights, faults
        self.steps: dict[str, ndarray] = {}

    def pick(self, usual: Any, options: dict[str, Any]) -> Any:
        return next((value for fault, value in options.items() if fault in self.faults), usual)

    def rounded(self, x: ndarray) -> ndarray:
        half = self.pick(np.float32, {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16})
        return x.astype(half).astype(np.float32)

    def get(self, name: str, absent: float = 0.0) -> Any:
        has = self.faults.__contains__
        parts = name.split(".")
        if has("first layer repeated") and parts[1] == "layers":
            name = ".".join([*parts[:2], "0", *parts[3:]])
        if has("keys and values swapped"):
            name = ".".join({"key": "value", "value": "key"}.get(p, p) for p in name.split("."))
        if has("two norms swapped") and name.startswith("decoder.layers.0"):
            a, b = "self_attention_norm", "cross_attention_norm"
            name = ".".join({a: b, b: a}.get(p, p) for p in name.split("."))
        ignored = (
            (has("no hidden bias") and name.endswith("hidden.bias"))
            or (
                has("one value bias missing")
                and name == "encoder.layers.0.self_attention.value.bias"
            )
            or (has("one gain ignored") and name == "decoder.layers.0.feed_forward_norm.weight")
        )
        if ignored or name not in self.weights:
            return absent
        turned = (has("every output matrix transposed") and "attention.output.weight" in name) or (
            has("one query matrix transposed")
            and name == "decoder.layers.0.cross_attention.query.weight"
        )
        return self.weights[name].T if turned else self.weights[name]

    def dense(self, name: str, x: ndarray) -> ndarray:
        return self.rounded(x @ self.get(name + ".weight")) + self.get(name + ".bias")

    def norm(self, name: str, x: ndarray) -> ndarray:
        eps = self.pick(self.config.layer_norm_eps, {"eps 1e-6": 1e-6, "eps 3e-4": 3e-4})
        std = x.std(-1, keepdims=True, ddof=int("unbiased variance" in self.faults))
        spread = std + eps if "eps outside" in self.faults else np.sqrt(std**2 + eps)
        x = (x - x.mean(-1, keepdims=True)) / spread
        return x * self.get(name + ".weight", 1.0) + self.get(name + ".bias")

    def embed(self, stack: Stack, ids: ndarray) -> ndarray:
        d = self.config.d_model
        scale = self.pick(math.sqrt(d), {"unscaled tokens": 1})
        if stack == "encoder":
            scale = self.pick(scale, {"tokens times d_model in the encoder": d})
        position = np.arange(ids.shape[1])[:, None] + ("positions from 1" in self.faults)
        angle = position * np.exp(
            -np.arange(0, d, 2) / d * np.log(self.pick(1e4, {"base 5000": 5e3}))
        )
        table = np.zeros((ids.shape[1], d), np.float32)
        if "sinusoid halves" in self.faults:
            table[:] = np.hstack([np.sin(angle), np.cos(angle)])
        else:
            table[:, 0::2], table[:, 1::2] = np.sin(angle), np.cos(angle)
        name = f"{stack}.embedding.tokens.weight"
        tokens = self.weights[name if name in self.weights else "encoder.embedding.tokens.weight"]
        return tokens[ids] * scale + table * ("no positions" not in self.faults)

    def attention(
        self, name: str, x: ndarray, keys: Any, values: Any, hidden: Any, on_source: bool
    ) -> ndarray:
        batch, length, d = x.shape
        heads = self.config.num_heads

        def split(y: ndarray) -> ndarray:
            if "heads by reshape" in self.faults:
                return y.reshape(batch, heads, -1, d // heads)
            if "interleaved heads" in self.faults:
                return np.stack([y[..., head::heads] for head in range(heads)], 1)
            return np.stack(np.split(y, heads, -1), 1)

        q, k, v = (
            split(self.dense(f"{name}.{part}", y))
            for part, y in (("query", x), ("key", keys), ("value", values))
        )
        divisors = {"unscaled scores": 1, "scores over sqrt(d_model)": d**0.5, "scores over 8": 8}
        scores = q @ k.swapaxes(-1, -2) / self.pick(math.sqrt(d / heads), divisors)
        hidden = np.broadcast_to(hidden, scores.shape)
        if "masks tiled over the batch" in self.faults:
            hidden = np.tile(hidden[:, 0], (heads, 1, 1)).reshape(scores.shape)
        if on_source and "source mask added" in self.faults:
            scores = scores + hidden
        else:
            hidden = ~hidden if on_source and "source mask inverted" in self.faults else hidden
            scores = np.where(hidden, self.pick(-1e9, {"fills with -inf": -np.inf}), scores)
        with np.errstate(invalid="ignore"):
            y = softmax(scores, axis=self.pick(3, {"softmax over queries": 2})) @ v
        if "merge by reshape" in self.faults:
            return self.dense(f"{name}.output", y.reshape(batch, length, d))
        return self.dense(f"{name}.output", np.concatenate(list(y.swapaxes(0, 1)), -1))

    def feed_forward(self, name: str, x: ndarray) -> ndarray:
        h = self.dense(f"{name}.hidden", x)
        kind = self.pick(self.config.activation, {kind: kind for kind in ("gelu", "silu", "cubic")})
        if "tanh GELU for erf" in self.faults:
            h = 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3)))
        elif kind == "relu":
            h = h * (h > 0)
        elif kind == "silu":
            h = h * (0.5 + 0.5 * np.tanh(h / 2))
        else:
            h = np.tanh(h) ** 3 if kind == "cubic" else h * 0.5 * (1 + erf(h * 0.5**0.5))
        y = self.dense(f"{name}.output", h)
        return y * (y > 0) if "relu at the end" in self.faults else y

    def wrap(self, name: str, x: Any, sublayer: Callable[[str, ndarray], ndarray]) -> ndarray:
        if (
            "one cross-attention skipped" in self.faults
            and name == "decoder.layers.1.cross_attention"
        ):
            return x
        pre = self.config.norm_first or "pre-norm" in self.faults
        pre |= "pre-norm in the encoder" in self.faults and name.startswith("encoder")
        y = self.steps[name] = sublayer(name, self.norm(name + "_norm", x) if pre else x)
        if "dropout" in self.faults:
            rate = self.config.dropout
            y = y * (self.random.random(y.shape) >= rate) / (1 - rate)
        lost = {
            "no residual": "*feed_forward",
            "no residual in one place": "decoder.layers.1.feed_forward",
            "no residual in the encoder's feed-forward": "encoder*feed_forward",
            "no residual around self-attention": "*self_attention",
        }
        if fnmatch(name, self.pick("", lost)):
            x = 0
        if "residual after norm" in self.faults:
            return x + self.norm(name + "_norm", y)
        return x + y if pre else self.norm(name + "_norm", x + y)

    def stack(
        self, stack: Stack, ids: ndarray, memory: Any = None, source_pad: Any = None
    ) -> tuple[Any, Any]:
        pad_id = self.pick(self.config.pad_id(stack), {"pad id 1": 1, "pad id 0 always": 0})
        pad = (ids == pad_id)[:, None, None, :]
        hidden, ones = pad, np.ones((ids.shape[1],) * 2, bool)
        if stack == "decoder" and "no future mask" not in self.faults:
            future = np.triu(ones, self.pick(1, {"future mask shifted": 2, "hides itself": 0}))
            others = {"no target padding mask": False, "target padding along queries": pad.mT}
            future = future.T if "future mask transposed" in self.faults else future
            hidden = self.pick(pad, others) | future
            hidden = hidden & ~np.diag(ones[0]) if "sees itself" in self.faults else hidden
        if "padded queries hidden" in self.faults:
            hidden = hidden | pad.mT

        def own(name: str, h: ndarray) -> ndarray:
            return self.attention(name, h, h, h, hidden, stack == "encoder")

        def cross(name: str, h: ndarray) -> ndarray:
            if "cross-attention to itself" in self.faults:
                return self.attention(name, h, h, h, hidden, False)
            values = h if "values from the decoder" in self.faults else memory
            if "no mask in cross-attention" in self.faults:
                return self.attention(name, h, memory, values, False, False)
            return self.attention(name, h, memory, values, source_pad, True)

        x = self.steps[f"{stack}.embedding"] = self.embed(stack, ids)
        for index in range(self.config.num_layers(stack)):
            layer = f"{stack}.layers.{index}"
            x = self.wrap(f"{layer}.self_attention", x, own)
            if memory is not None:
                x = self.wrap(f"{layer}.cross_attention", x, cross)
            x = self.steps[layer] = self.wrap(f"{layer}.feed_forward", x, self.feed_forward)
        if self.config.final_norm or "final norm" in self.faults:
            x = self.norm(f"{stack}.norm", x)
        return x, pad

    def run(self, src: ndarray | None, tgt: ndarray | None) -> dict[str, Any]:
        x, pad = (None, None) if src is None else self.stack("encoder", src)
        if tgt is not None:
            x = self.stack("decoder", tgt, x, pad)[0]
            tables = [w.T for name, w in self.weights.items() if name.endswith("tokens.weight")]
            x = x @ self.weights.get("output.weight", tables[-1]) + self.get("output.bias")
        last = self.pick(None, {"probabilities": softmax, "log-probabilities": log_softmax})
        return self.steps | {"output": last(x, axis=-1) if last else x}
