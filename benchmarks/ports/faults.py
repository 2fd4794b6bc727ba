"""Single faults, each an edit to a port's source, with the lines that it would be right to name."""

import linecache
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Fault:
    old: str
    new: str
    consumers: tuple[str, ...] = ()  # text on the lines that first compute with its result


def fault(old: str, new: str, *consumers: str) -> Fault:
    return Fault(old, new, consumers)


def planted(port: str, fault: Fault | None = None) -> tuple[Any, set[int]]:
    """The port's module with the fault in it, and the numbers of the faulty and consuming lines."""
    source = (Path(__file__).parent / f"{port}.py").read_text(encoding="utf-8")
    lines: set[int] = set()
    if fault:
        lines.add(source[: source.index(fault.old)].count("\n") + 1)
        source = source.replace(fault.old, fault.new, 1)
        lines |= {source[: source.index(text)].count("\n") + 1 for text in fault.consumers}
    file = f"planted/{port}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    module = sys.modules[f"planted_{port}"] = types.ModuleType(f"planted_{port}")
    exec(compile(source, file, "exec"), vars(module))
    return module, lines


_SCORES, _HEADS = '"bqhd,bkhd->bhqk"', '"bhqk,bkhd->bqhd"'
_PARAMS = '    params = {"table"'

FAULTS: dict[str, dict[str, Fault]] = {
    "llama_jax": {
        "epsilon": fault("1e-5", "1e-6"),
        "sum for mean": fault("jnp.mean(jnp", "jnp.sum(jnp", "rsqrt"),
        "gain of 1 + w": fault("* gain", "* (1 + gain)"),
        "rotary base": fault("10000.0", "100000.0", "a * cos"),
        "rotary direction": fault(
            "a * cos - b * sin, b * cos + a", "a * cos + b * sin, b * cos - a"
        ),
        "rotary pairs": fault(
            "x[..., :half], x[..., half:]", "x[..., ::2], x[..., 1::2]", "a * cos"
        ),
        "keys not rotated": fault("rotate(q), rotate(k)", "rotate(q), k", _SCORES),
        "keys tiled": fault(
            "jnp.repeat(k, HEADS // KEY_HEADS, axis=2)", "jnp.tile(k, (1, 1, 2, 1))", _SCORES
        ),
        "values tiled": fault(
            "jnp.repeat(v, HEADS // KEY_HEADS, axis=2)", "jnp.tile(v, (1, 1, 2, 1))", _HEADS
        ),
        "scale": fault("q.shape[-1] ** -0.5", "width**-0.5"),
        "mask shifted": fault("bool))", "bool), 1)", "jnp.where"),
        "mask fills with NaN": fault(
            "jnp.where(visible, scores, -1e9)", "scores + (1 - visible) * -jnp.inf"
        ),
        "softmax axis": fault("scores, axis=-1", "scores, axis=-2"),
        "softmax in bfloat16": fault(
            "softmax(scores, axis=-1)", 'softmax(scores.astype("bfloat16")).astype(x.dtype)'
        ),
        "heads merged wrongly": fault("->bqhd", "->bhqd", '@ p["wo"]'),
        "GELU for SiLU": fault("nn.silu", "nn.gelu"),
        "wrong norm": fault('p["norm2"]', 'p["norm1"]', "* gain"),
        "no residual": fault('x + h @ p["down"]', 'h @ p["down"]', "jnp.square"),
        "no final norm": fault('x = rms_norm(x, params["norm"])', "pass", '@ params["head"]'),
        "queries transposed": fault(
            _PARAMS, f'    layers["wq"] = layers["wq"].swapaxes(1, 2)\n{_PARAMS}', '@ p["wq"]'
        ),
        "keys and values swapped": fault(
            'k_proj",\n    "wv": "self_attn.v',
            'v_proj",\n    "wv": "self_attn.k',
            '@ p["wk"]',
            '@ p["wv"]',
        ),
        "one weight rounded": fault(
            _PARAMS, f'    layers["up"] = layers["up"].astype("float16")\n{_PARAMS}', '@ p["up"]'
        ),
    },
    "llama_torch": {
        "default epsilon": fault(
            "nn.RMSNorm(WIDTH, eps=1e-5)", "nn.RMSNorm(WIDTH)", "self.norm1(x)"
        ),
        "weights not permuted": fault(
            'interleaved(w["k_proj"])', 'w["k_proj"]', "self.qkv(h)", "pairs * turns"
        ),
        "rotary base": fault("10000", "500000", "pairs * turns"),
        "not causal": fault("is_causal=True", "is_causal=False"),
        "unscaled": fault("is_causal=True", "is_causal=True, scale=1.0"),
        "attention dropout": fault("is_causal=True", "is_causal=True, dropout_p=0.1"),
        "no transpose back": fault(
            "h.transpose(1, 2).flatten(2)", "h.reshape(x.shape)", "self.out(h)"
        ),
        "gate and up swapped": fault("gate, up =", "up, gate =", "F.silu"),
        "residual after the norm": fault("x = x + self.out(h)", "x = self.norm1(x) + self.out(h)"),
        "head never loaded": fault('state["head"] =', 'state["output"] =', "self.head(x)"),
        "gain never loaded": fault('"norm2": w', '"norm_2": w', "self.norm2(x)"),
        "output transposed": fault('w["o_proj"]', 'w["o_proj"].T', "self.out(h)"),
        "embeddings scaled": fault(
            "self.table(ids)", "self.table(ids) * WIDTH**0.5", "self.norm1(x)"
        ),
        "last layer skipped": fault("in self.blocks:", "in self.blocks[:-1]:", "self.norm(x)"),
    },
    "gpt2_numpy": {
        "epsilon": fault("1e-5", "1e-6"),
        "epsilon outside": fault("np.sqrt(variance + 1e-5)", "(np.sqrt(variance) + 1e-5)"),
        "unbiased variance": fault("np.var(x,", "np.var(x, ddof=1,", "(x - mean)"),
        "no bias in the norm": fault("gain * x + bias", "gain * x", "packed = "),
        "softmax axis": fault("powers.sum(axis=-1", "powers.sum(axis=0"),
        "GELU's constant": fault("0.044715", "0.44715"),
        "keys and queries swapped": fault("q, k, v =", "k, q, v =", "k[head].T"),
        "scale": fault("size**0.5", "size"),
        "mask transposed": fault(
            "np.triu(np.ones((len(x), len(x)), x.dtype), 1)",
            "np.tri(len(x), k=-1, dtype=x.dtype)",
            "+ future",
        ),
        "one head's values for all": fault("v[head]", "v[0]"),
        "projection transposed": fault('w["attn.c_proj.weight"]', 'w["attn.c_proj.weight"].T'),
        "bias missing": fault(' + w["mlp.c_fc.bias"]', "", "0.5 * x"),
        "positions from 1": fault("[: len(ids)]", "[1 : len(ids) + 1]"),
        "first layer twice": fault("x = block(x, layer)", "x = block(x, layers[0])", "gain * x"),
    },
    "bert_nnx": {
        "default epsilon": fault(
            "self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-12",
            "self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-6",
            "self.norm(x)",
        ),
        "tanh GELU": fault(", approximate=False", ""),
        "mask inverted": fault(":] > 0", ":] == 0", "self.attention(x"),
        "mask on queries": fault("None, None, :]", "None, :, None]", "self.attention(x"),
        "no mask": fault("x, mask=mask", "x"),
        "other head count": fault("HEADS, WIDTH, decode", "2, WIDTH, decode", "self.attention(x"),
        "no token types": fault("x = x + self.types(jnp.zeros_like(ids))", "pass", "self.norm(x)"),
        "norm before the sum": fault("self.norm1(x + h)", "x + self.norm1(h)"),
        "pools the last token": fault("x[:, 0]", "x[:, -1]"),
        "no tanh": fault("jnp.tanh(pooled)", "pooled", "self.pooler(x"),
        "dropout left on": fault("model.eval()", "pass", "self.dropout(h)"),
        "not transposed": fault("weight.T.reshape", "weight.reshape", "self.attention(x"),
    },
    "convnet_linen": {
        "SAME padding": fault("strides=2, padding=1", 'strides=2, padding="SAME"'),
        "kernel's axes": fault("transpose(2, 3, 1, 0)", "transpose(3, 2, 1, 0)", 'name="stem"'),
        "reshape for transpose": fault(
            "images.transpose(0, 2, 3, 1)", "images.reshape(2, 12, 12, 3)", 'name="stem"'
        ),
        "batch norm's epsilon": fault("True, epsilon=1e-5", "True, epsilon=1e-3"),
        "statistics not loaded": fault(
            'weights["stem_norm.running_var"]', "jnp.ones(8)", "nn.BatchNorm"
        ),
        "groups": fault("GroupNorm(2", "GroupNorm(4"),
        "default slope": fault("(h, 0.2)", "(h)"),
        "no residual": fault("x + h", "h", "max_pool"),
        "average pool": fault("max_pool", "avg_pool"),
        "flattened channels last": fault(
            "x.transpose(0, 3, 1, 2).reshape", "x.reshape", "nn.Dense"
        ),
        "softmax axis": fault("axis=-1", "axis=0"),
    },
    "lstm_equinox": {
        "gate order": fault("i, f, g, o =", "i, g, f, o =", "keep =", "write ="),
        "forget bias": fault("sigmoid(f)", "sigmoid(f + 1)"),
        "one bias": fault(' + w[f"lstm.bias_hh_{end}"]', "", "gates = "),
        "no tanh": fault("jnp.tanh(c)", "c"),
        "state swapped": fault("return (h, c), h", "return (c, h), h", "gates = "),
        "cell as output": fault("return (h, c), h", "return (h, c), c", "(self.head)"),
        "starts from ones": fault("jnp.zeros(", "jnp.ones(", "gates = "),
        "not reversed back": fault("[::-1])[::-1]", "[::-1])", "both = ", "(self.head)"),
        "directions swapped": fault("[left, right]", "[right, left]", "(self.head)"),
        "forward weights twice": fault('"l0_reverse"', '"l0"', "gates = "),
    },
    "grouped_torch": {
        "groups across heads": fault(
            "(KEY_HEADS, GROUP, HEAD)).permute(0, 2, 3,",
            "(GROUP, KEY_HEADS, HEAD)).permute(0, 3, 2,",
            "rotate(q) @",
        ),
        "rotary base": fault("1e6", "1e4", "a * cos"),
        "rotary pairs": fault("x.chunk(2, -1)", "x[..., ::2], x[..., 1::2]", "a * cos"),
        "scale": fault("HEAD**-0.5", "HEAD**-1"),
        "groups merged wrongly": fault("permute(0, 3, 1, 2, 4)", "permute(0, 3, 2, 1, 4)"),
        "sigmoid shares": fault("votes.softmax(-1)", "votes.sigmoid()"),
        "rows of other tokens": fault("order // CHOSEN", "order % len(x)", "gate, up ="),
        "gate and up swapped": fault("gate, up =", "up, gate =", "F.silu"),
        "GELU for SiLU": fault("F.silu", "F.gelu"),
        "not sorted back": fault("order.argsort()]", "order]", "results * shares"),
        "mean of experts": fault(").sum(1)", ").mean(1)"),
        "last norm's gain": fault(
            'w["model.norm.weight"]', 'layer["input_layernorm.weight"]', "F.rms_norm"
        ),
    },
    "experts_torch": {
        "one expert": fault("votes.topk(CHOSEN)", "votes.topk(1)", "best / best"),
        "not renormalised": fault(
            "best = best / best.sum(-1, keepdim=True)", "pass", "shares = torch", "shares[..."
        ),
        "sigmoid router": fault("T).softmax(-1)", "T).sigmoid()"),
        "no gate": fault("gate * gate.sigmoid()", "gate.sigmoid()"),
        "mean of experts": fault("results).sum(2)", "results).mean(2)"),
        "queries unscaled": fault("q = q / HEAD**0.5", "pass", _SCORES),
        "mask hides the diagonal": fault("triu(1)", "triu(0)", "scores.softmax"),
        "rotary base": fault("1e6", "1e4", "part * cos"),
        "residual overwritten": fault("x += experts", "x = experts", "(x * x)"),
    },
}
