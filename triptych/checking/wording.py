"""What each knob's setting means, in words: the cause's id, what the port does, and the fix."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from triptych.checking.moves import divisors, token_scales
from triptych.checking.result import CauseId, figure
from triptych_specs.config import TransformerConfig


class Words(NamedTuple):
    id: CauseId
    does: str  # completes "the port ..."
    fix: str


_HEADS_FIX = "reshape to (batch, len, heads, d_head), then swap axes 1 and 2; undo both to merge"
_HIDE_FIX = "set hidden scores to -inf, or to the dtype's lowest value, before the softmax"
_ANGLES_FIX = "columns 2i and 2i+1 hold the sine and cosine of pos / 10000^(2i / d_model)"
_CROSS_FIX = "take queries from the decoder, and keys and values from the encoder's final output"

_EFFECTS = {
    "adds 1": "adds the {} mask to the scores as 0 and 1, which favours the hidden keys",
    "subtracts 1": "adds the {} mask to the scores as 1 and 0, which hides nothing",
    "zeroes": "sets the scores under the {} mask to about 0, which hides nothing",
    "after softmax": "applies the {} mask after the softmax",
}
_MEMORIES = {
    "decoder": "the decoder",
    "memory": "the encoder",
    "embedding": "the encoder's input",
    "unnormalised": "the encoder before its final norm",
    "same layer": "the encoder layer of the same number",
    "0": "the encoder's first layer",
}

# knob: the cause's id, the fix, and what each value does.
_CHOICES: dict[str, tuple[CauseId, str, Mapping[Any, str]]] = {
    "norm_first": (
        "norm-order",
        "post-norm is norm(x + sublayer(x)); pre-norm is x + sublayer(norm(x))",
        {
            True: "normalises before the sublayer (pre-norm)",
            False: "normalises after the residual sum (post-norm)",
        },
    ),
    "final_norm": (
        "final-norm",
        "normalise a stack's output if, and only if, final_norm is set",
        {True: "has a LayerNorm after the last layer", False: "has no norm after the last layer"},
    ),
    "embedding_norm": (
        "embedding-norm",
        "normalise the embeddings if, and only if, embedding_norm is set",
        {True: "has a LayerNorm after the embedding", False: "has no norm after the embedding"},
    ),
    "variance": (
        "layer-norm-variance",
        "compute (x - mean) / sqrt(variance + eps), with a variance that divides by n",
        {
            "n-1": "divides LayerNorm's variance by n-1, as torch.var and torch.std do by default",
            "outside": "adds LayerNorm's epsilon outside the root",
            "n-1 outside": "divides LayerNorm's variance by n-1 and adds epsilon outside the root",
            "uncentred": "does not subtract the mean in LayerNorm, which makes it RMSNorm",
            "no root": "divides by LayerNorm's variance, not by its root",
        },
    ),
    "residual": (
        "residual",
        "add the sublayer's own input, as it was before any pre-norm, and ahead of any post-norm",
        {
            "none": "has no residual sum",
            "normalised": "takes the residual from after the norm: norm(x) + sublayer(...)",
            "after norm": "adds the residual after the norm: x + norm(sublayer(x))",
            "layer input": "adds the whole layer's input as the residual, not the sublayer's",
            "twice": "adds the residual twice",
        },
    ),
    "activated_output": (
        "activation",
        "apply the activation once, between the two maps",
        {True: "applies the activation after the second feed-forward map too"},
    ),
    "scaled_positions": (
        "embedding-scale",
        "scale the tokens first, then add the positions",
        {True: "scales the positions along with the tokens"},
    ),
    "positions": (
        "positions",
        "add the positions that the config names: sinusoidal ones alternate sine and cosine",
        {
            "none": "adds no positions",
            "sinusoidal": "alternates sines and cosines",
            "sinusoidal_halves": "puts all the sines before all the cosines",
            "cosine": "has sine and cosine the wrong way round",
            "cosine_halves": "puts all the cosines before all the sines",
        },
    ),
    "exponent": (
        "positions",
        _ANGLES_FIX,
        {
            "by column": "gives each cosine another frequency than its sine",
            "endpoint": "spaces the frequencies by d_model/2 - 1, as fairseq does",
        },
    ),
    "counting": (
        "positions",
        "number the columns of a (batch, len) input 0, 1, 2, ...",
        {
            "rows": "numbers positions along the batch axis",
            "real tokens": "skips padding when it numbers positions",
        },
    ),
    "across": (
        "batch-mixing",
        "pass batch_first=True, or hand the layers (len, batch, d_model)",
        {True: "attends across the rows of a batch, not along the sequence"},
    ),
    "late_division": (
        "attention-scale",
        "divide the scores before the softmax",
        {True: "divides by sqrt(d_head) after the softmax"},
    ),
    "split": (
        "head-split",
        _HEADS_FIX,
        {
            "no transpose": "splits heads by reshaping straight to (batch, heads, len, d_head)",
            "strided": "splits heads as (d_head, heads), so that they interleave",
        },
    ),
    "merge": (
        "head-split",
        _HEADS_FIX,
        {
            "no transpose": "merges heads without first moving their axis back",
            "strided": "merges heads as (d_head, heads), so that they interleave",
        },
    ),
    "softmax": (
        "softmax-axis",
        "take the softmax over the keys, the last axis of the scores",
        {
            "queries": "takes the softmax over the queries",
            "heads": "takes the softmax over the heads",
            "none": "takes no softmax of the scores",
        },
    ),
    "padding": (
        "padding-mask",
        "hide exactly the keys whose id is the pad id",
        {
            "none": "does not mask padding",
            "inverted": "inverts the padding mask: it hides the real tokens",
            "early": "shifts the padding mask one key to the left",
            "late": "shifts the padding mask one key to the right",
            "by length": "masks padding by length",
            "queries": "lays the padding mask along the queries, not the keys",
            "other stack": "uses the other stack's padding mask",
        },
    ),
    "future": (
        "future-mask",
        "hide key k from query q where k > q, in the decoder's self-attention and nowhere else",
        {
            "none": "has no future mask",
            "causal": "applies a future mask",
            "peeks": "shifts the future mask, so that each query sees the next token",
            "hides self": "shifts the future mask, so that no query sees itself",
            "inverted": "inverts the future mask: each query sees only later tokens",
            "transposed": "transposes the future mask: each query sees itself and later tokens",
            "self only": "lets each query see only the key at its own position",
        },
    ),
    "join": (
        "future-mask",
        "hide a key if either mask hides it",
        {"both": "hides a key only if both the future mask and the padding mask do"},
    ),
    **{
        f"{mask}_effect": (
            f"{mask}-mask",
            _HIDE_FIX,
            {k: v.format(mask) for k, v in _EFFECTS.items()},
        )
        for mask in ("padding", "future")
    },
    **{
        role: (
            "cross-attention-source",
            _CROSS_FIX,
            {name: f"takes {role} from {source}" for name, source in _MEMORIES.items()},
        )
        for role in ("queries", "keys", "values")
    },
    "transposed": (
        "transposed-weight",
        "matrices come as (in, out) and nn.Linear stores (out, in): transpose, do not reshape",
        {True: "reads a matrix with its axes swapped"},
    ),
    "skipped": ("unused-weight", "apply every part of every layer", {True: "skips a step"}),
    "source": (
        "unused-weight",
        "load each tensor into the module of that name, and call each module once",
        {
            "no bias": "leaves out a bias",
            "left out": "never applies a tensor",
            "swapped": "swaps tensors",
            "borrowed": "reads one tensor in place of another, which it never reads",
        },
    ),
    "layer": (
        "shared-layers",
        "build each layer apart, with its own weights: [layer] * n repeats one object",
        {"borrowed": "repeats one layer's weights", "swapped": "swaps layers"},
    ),
}

_OTHER_IDS: dict[str, tuple[CauseId, str]] = {
    "no bias": ("missing-bias", "load the bias and add it"),
    "swapped": ("swapped-weights", "give each module its own tensors"),
}
_EPSILONS = {1e-6: ", Flax's default", 1e-5: ", PyTorch's default", 1e-3: ", Keras's default"}
_BASES = {1e2: " (or half the exponent)", 1e8: " (or twice the exponent)"}


def words(config: TransformerConfig, knob: str, value: Any) -> Words:
    if knob in _CHOICES:
        cause, fix, values = _CHOICES[knob]
        cause, fix = _OTHER_IDS.get(value, (cause, fix))
        return Words(cause, values[value], fix)
    if knob == "eps":
        remark = " (or any as small)" if value < 1e-11 else _EPSILONS.get(value, "")
        does = f"uses LayerNorm epsilon {figure(value, 7)}{remark}"
        return Words("layer-norm-eps", does, f"use {figure(config.layer_norm_eps, 7)}")
    if knob == "activation":
        names = {"gelu": "the exact (erf) GELU", "gelu_tanh": "the tanh GELU", "none": "nothing"}
        does = f"uses {names.get(value, value)} as its activation"
        return Words("activation", does, f"use {names.get(config.activation, config.activation)}")
    if knob in ("token_scale", "logit_scale"):
        what = "token embeddings" if knob == "token_scale" else "logits"
        does = f"multiplies the {what} by {_named(value, token_scales(config))}"
        does = f"does not scale the {what}" if value == 1 else does
        scaled = config.scale_embeddings and knob == "token_scale"
        fix = "multiply them by sqrt(d_model)" if scaled else "leave them unscaled"
        return Words("embedding-scale", does, fix)
    if knob == "divisor":
        does = f"divides the attention scores by {_named(value, divisors(config))}"
        does = "does not scale the attention scores" if value == 1 else does
        fix = f"divide them once by sqrt(d_head) = {math.sqrt(config.d_head):.4g}"
        return Words("attention-scale", does, fix)
    if knob == "heads":
        return Words("head-split", f"splits into {value} heads", f"use {config.num_heads}")
    if knob == "base":
        does = f"has a sinusoid base of {figure(value, 7)}{_BASES.get(value, '')}"
        return Words("positions", does, _ANGLES_FIX)
    if knob == "offset":
        first = config.position_offset if config.positions == "learned" else 0
        return Words("positions", f"numbers positions from {value}", f"start at {first}")
    assert knob == "pad_id"
    masked = "the other stack's pad id" if value == "other" else f"id {value}"
    does = f"masks {masked} as padding, whatever the config's pad id"
    return Words("padding-mask", does, "mask src_pad_id in the source and tgt_pad_id in the target")


def _named(value: float, names: Mapping[float, str]) -> str:
    return names.get(value) or figure(value, 7)
