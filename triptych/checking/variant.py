"""The reference with its knobs exposed. With none of them turned, it equals `impl_numpy`."""

from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from triptych.checking import formulas
from triptych.checking.formulas import Hidden, Scores, States
from triptych.checking.knobs import Key, Variant, defaults, key_stack, layer_sites
from triptych.checking.probes import Probe, is_blank
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.shapes import sublayers


class Impossible(Exception):
    """The variant's shapes do not fit this probe, so it would have crashed the port too."""


@cache
def _split_at_layer(name: str) -> tuple[str, str]:
    layer = ".".join(name.split(".")[:3]) if ".layers." in name else ""
    return layer, name.removeprefix(layer)


class Run:
    """One forward pass. It skips what a probe has silenced, and notes the knobs that it reads."""

    def __init__(
        self, config: TransformerConfig, variant: Variant, probe: Probe, dtype: type = np.float32
    ) -> None:
        self.config, self.probe, self.dtype = config, probe, dtype
        self.settings = {**defaults(config), **variant}
        self.read: set[Key] = set()
        self.multiplications = 0
        self._encoder_states: dict[str, States] = {}

    def output(self, columns: int | None = None) -> Float[ndarray, "batch len columns"]:
        with np.errstate(all="ignore"):
            if not self.config.has_decoder:
                return self.stack("encoder", {})[..., :columns]
            x = self.stack("decoder", {})
            tied = self.config.tie_embeddings != "none"
            matrix = self.tokens("decoder") if tied else self.tensor("output.weight")
            assert matrix is not None
            if tied or self.knob("source", "output.weight") != "output.weight":
                matrix = matrix.T
            logits = self.multiply(x, matrix[:, :columns]) * self.knob("logit_scale", "output")
            bias = self.tensor("output.bias")
            return logits if bias is None else logits + bias[:columns]

    def knob(self, knob: str, site: str) -> Any:
        self.read.add(key := (knob, site))
        return self.settings[key]

    def tensor(self, name: str) -> Float[ndarray, "..."] | None:
        """What the variant uses for a weight. None: there is none, or it is left out."""
        source = self.knob("source", name) if ("source", name) in self.settings else None
        if source is None:
            return None
        layer, rest = _split_at_layer(source)
        source = self.knob("layer", layer) + rest if layer else source
        tensor = self.probe.weights[source]
        if tensor.ndim == 2 and not is_blank(tensor) and self.knob("transposed", name):
            return tensor.reshape(tensor.shape[::-1]).T
        return tensor

    def multiply(self, x: States, matrix: Float[ndarray, "d_in d_out"]) -> States:
        if is_blank(matrix):
            return np.zeros((*x.shape[:2], matrix.shape[1]), x.dtype)
        self.multiplications += x.size * matrix.shape[1]
        return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:2], -1)

    def linear(self, site: str, x: States) -> States:
        matrix, bias = self.tensor(f"{site}.weight"), self.tensor(f"{site}.bias")
        x = x if matrix is None else self.multiply(x, matrix)
        return x if bias is None else x + bias

    def norm(self, site: str, x: States) -> States:
        if site.endswith("_norm") and self.knob("skipped", site):
            return x
        x = formulas.normalise(x, self.knob("variance", site), self.knob("eps", site))
        gain, bias = self.tensor(f"{site}.weight"), self.tensor(f"{site}.bias")
        x = x if gain is None else x * gain
        return x if bias is None or is_blank(bias) else x + bias

    def tokens(self, stack: Stack) -> Float[ndarray, "vocab d_model"]:
        owner = "encoder" if self.config.shares_token_table else stack
        table = self.tensor(f"{owner}.embedding.tokens.weight")
        assert table is not None
        return table

    def positions(self, stack: Stack) -> Float[ndarray, "#batch len d_model"]:
        """All that is added to the scaled tokens."""
        site, ids = f"{stack}.embedding", self.probe.ids[stack]
        counting, layout = self.knob("counting", site), self.knob("positions", site)
        index = np.arange(ids.shape[1])[None]
        if counting == "rows":
            index = np.arange(len(ids))[:, None] + 0 * index
        elif counting == "real tokens":
            index = np.maximum(np.cumsum(~self.probe.padding(stack), axis=1) - 1, 0)
        index = index + self.knob("offset", site)
        added = np.zeros((*index.shape, self.config.d_model), self.dtype)
        if layout == "learned":
            table = self.tensor(f"{site}.positions.weight")
            added += 0 if table is None else table.take(index, axis=0, mode="clip")
        elif layout != "none":
            base, exponent = self.knob("base", site), self.knob("exponent", site)
            span = int(index.min()), int(index.max()) + 1
            added += formulas.sinusoids(span, self.config.d_model, layout, base, exponent)[
                index - span[0]
            ]
        if self.knob("scaled_positions", site):
            added *= self.knob("token_scale", site)
        types = self.tensor(f"{site}.types.weight")
        return added if types is None else added + types[0]

    def stack(self, stack: Stack, states: dict[str, States]) -> States:
        site, table, ids = f"{stack}.embedding", self.tokens(stack), self.probe.ids[stack]
        x: States = table.take(ids, axis=0, mode="clip").astype(self.dtype)
        x = x * self.knob("token_scale", site) + self.positions(stack)
        if self.knob("embedding_norm", f"{site}.norm"):
            x = self.norm(f"{site}.norm", x)
        states["embedding"] = x
        for index, layer in enumerate(layer_sites(self.config, stack)):
            layer_input = x
            for sublayer in sublayers(self.config, stack):
                x = self.block(f"{layer}.{sublayer}", x, layer_input)
            states[str(index)] = states["unnormalised"] = x
        if self.knob("final_norm", f"{stack}.norm"):
            x = self.norm(f"{stack}.norm", x)
        states["memory"] = x
        return x

    def block(self, site: str, x: States, layer_input: States) -> States:
        """A sublayer with its residual sum and its norm."""
        norm, residual = f"{site}_norm", self.knob("residual", site)
        norm_first, silent = self.knob("norm_first", site), self.is_silent(site)
        if norm_first and silent and residual == "plain":
            return x
        h = self.norm(norm, x) if norm_first else x
        if silent:
            y = np.zeros_like(x)
        elif site.endswith("feed_forward"):
            activation = formulas.ACTIVATIONS[self.knob("activation", site)]
            y = self.linear(f"{site}.output", activation(self.linear(f"{site}.hidden", h)))
            y = activation(y) if self.knob("activated_output", site) else y
        else:
            y = self.attention(site, h, x)
        if self.knob("skipped", site) and self.knob("skipped", norm):
            return x
        if residual == "normalised":
            return self.norm(norm, x) + y
        if residual == "after norm":
            return x + self.norm(norm, y)
        if residual == "twice":
            y = 2 * x + y
        elif residual != "none":
            y = y + (layer_input if residual == "layer input" else x)
        return y if norm_first else self.norm(norm, y)

    def is_silent(self, site: str) -> bool:
        if self.knob("skipped", site):
            return True
        matrix, bias = self.tensor(f"{site}.output.weight"), self.tensor(f"{site}.output.bias")
        return matrix is not None and is_blank(matrix) and (bias is None or is_blank(bias))

    def attention(self, site: str, x: States, stream: States) -> States:
        inputs, origin = [x, x, x], key_stack(site)
        if site.endswith("cross_attention"):
            sources = [self.knob(knob, site) for knob in ("queries", "keys", "values")]
            inputs = [x if name == "decoder" else self.memory(name, site) for name in sources]
            origin = "decoder" if sources[1] == "decoder" else origin
            if inputs[0].shape != stream.shape or inputs[1].shape != inputs[2].shape:
                raise Impossible
        axes = (1, 0, 2) if self.knob("across", site) else (0, 1, 2)
        inputs = [source.transpose(axes) for source in inputs]
        if len(inputs[0]) != len(inputs[1]):
            raise Impossible
        heads, split = self.knob("heads", site), self.knob("split", site)
        query, key, value = (
            formulas.split_heads(self.linear(f"{site}.{part}", source), heads, split)
            for part, source in zip(("query", "key", "value"), inputs, strict=True)
        )
        scores, divisor = query @ key.swapaxes(2, 3), self.knob("divisor", site)
        if self.knob("late_division", site):
            weights = self.attend(site, scores, origin) / divisor
        else:
            weights = self.attend(site, scores / divisor, origin)
        merged = formulas.merge_heads(weights @ value, self.knob("merge", site))
        return self.linear(f"{site}.output", merged.transpose(axes))

    def memory(self, name: str, site: str) -> States:
        """One of the encoder's states. The encoder runs only if something asks."""
        if not self._encoder_states:
            self.stack("encoder", self._encoder_states)
        name = site.split(".")[2] if name == "same layer" else name
        return self._encoder_states.get(name, self._encoder_states["unnormalised"])

    def attend(self, site: str, scores: Scores, origin: Stack) -> Scores:
        padding = self.padding_mask(site, origin, scores.shape)
        future = formulas.future_mask(scores.shape[2], scores.shape[3], self.knob("future", site))
        effects = self.knob("padding_effect", site), self.knob("future_effect", site)
        join = self.knob("join", site)
        if join == "both":
            padding = future = padding & future
        if effects[0] == effects[1] and join != "sum":
            masks = [(padding | future, effects[0])]
        else:
            masks = [(padding, effects[0]), (future, effects[1])]
        hidden = dropped = np.zeros((1, 1, 1, 1), bool)
        for mask, effect in masks:
            if effect == "hides":
                hidden = hidden | mask
            elif effect == "after softmax":
                dropped = dropped | mask
            else:
                scores = np.where(mask, formulas.LEAKS[effect](scores), scores)
        over, empty = self.knob("softmax", site), self.knob("empty", site)
        return formulas.softmax(scores, hidden, future, over, empty) * ~dropped

    def padding_mask(self, site: str, origin: Stack, shape: tuple[int, ...]) -> Hidden:
        how, pad_id = self.knob("padding", site), self.knob("pad_id", site)
        other: dict[Stack, Stack] = {"encoder": "decoder", "decoder": "encoder"}
        origin = other[origin] if how == "other stack" else origin
        if isinstance(pad_id, str):
            pad_id = self.probe.config.pad_id(origin if pad_id == "own" else other[origin])
        mask = formulas.padding_mask(self.probe.ids[origin] == pad_id, how)
        if any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
            raise Impossible
        return mask
