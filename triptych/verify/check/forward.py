"""The reference with its faults exposed. With none of them turned, it equals `impl_numpy`."""

from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Integer
from numpy import ndarray

from triptych.verify.check import sites
from triptych.verify.check.faults import (
    attention,
    defaults,
    embeddings,
    feed_forward,
    masks,
    norms,
    relative,
    rotary,
    tensors,
    wiring,
)
from triptych.verify.check.faults.attention import Heads, States
from triptych.verify.check.faults.fault import Fault, Key, Variant
from triptych.verify.check.faults.masks import Hidden, Scores
from triptych.verify.check.probes import Probe, is_blank
from triptych.verify.check.sites import OUTPUT, STACKS, Site
from triptych_specs.config import Stack
from triptych_specs.layers import sublayers

Positions = Integer[ndarray, "#batch len"]


class Impossible(Exception):
    """The variant's shapes do not fit this probe, so it would have crashed the port too."""


@cache
def _split_at_layer(name: Site) -> tuple[Site | None, str]:
    if name.layer is None or "relative_bias" in name:
        return None, name
    return STACKS[name.stack] + f".layers.{name.layer}", f".{name.role}"


class Run:
    """One forward pass. It skips what a probe has silenced, and notes the faults that it reads."""

    def __init__(self, variant: Variant, probe: Probe, dtype: type = np.float32) -> None:
        self.config, self.probe, self.dtype = probe.config, probe, dtype
        self.values = {**defaults(probe.config), **variant}
        self.read: set[Key] = set()
        self.multiplications = 0
        # The positions at which rounding could send a token to another expert.
        self.undecided: Bool[ndarray, "batch len"] = np.zeros_like(probe.real)
        self._encoder_states: dict[str, States] = {}

    def output(self) -> Float[ndarray, "batch len columns"]:
        with np.errstate(all="ignore"):
            x = self.stack(self.config.stacks[-1], {})
            return self.logits(x) if self.config.has_decoder else x

    def get(self, fault: Fault, site: Site, absent: Any = None) -> Any:
        """The fault's value, or `absent` if the site has no such fault."""
        if (key := (fault, site)) not in self.values:
            return absent
        self.read.add(key)
        return self.values[key]

    def tensor(self, name: Site) -> Float[ndarray, "..."] | None:
        """What the variant uses for a weight. None: there is none, or it is left out."""
        source = self.get(tensors.SOURCE, name)
        if source is None:
            return None
        layer, rest = _split_at_layer(source)
        tensor = self.probe.weights.get(self.get(tensors.LAYER, layer) + rest if layer else source)
        if tensor is None:  # it is taken from a layer of another kind
            raise Impossible
        if tensor.ndim == 2 and not is_blank(tensor) and self.get(tensors.TRANSPOSED, name):
            return tensor.reshape(tensor.shape[::-1]).T
        return tensor

    def table(self, name: Site) -> Float[ndarray, "rows columns"]:
        table = self.tensor(name)
        assert table is not None
        return table

    def multiply(self, x: ndarray, matrix: Float[ndarray, "d_in d_out"]) -> ndarray:
        if is_blank(matrix):
            return np.zeros((*x.shape[:-1], matrix.shape[1]), x.dtype)
        self.multiplications += x.size * matrix.shape[1]
        return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], matrix.shape[1])

    def linear(self, site: Site, x: ndarray) -> ndarray:
        matrix, bias = self.tensor(site + ".weight"), self.tensor(site + ".bias")
        if matrix is None and self.probe.weights[site + ".weight"].shape != (x.shape[-1],) * 2:
            raise Impossible
        x = x if matrix is None else self.multiply(x, matrix)
        return x if bias is None else x + bias

    def norm(self, site: Site, x: ndarray, whole: bool = False) -> ndarray:
        """With `whole`, the statistics of (batch, heads, len, d_head) are taken over all heads."""
        if self.get(tensors.SKIPPED, site):
            return x
        formula = [self.get(fault, site) for fault in (norms.KIND, norms.VARIANCE, norms.EPS)]
        if whole:
            merged = norms.normalise(attention.merge_heads(x, "plain"), *formula)
            x = attention.split_heads(merged, x.shape[1], "plain")
        else:
            x = norms.normalise(x, *formula)
        gain, bias = self.tensor(site + ".weight"), self.tensor(site + ".bias")
        x = x if gain is None else x * (gain + self.get(norms.GAIN_OFFSET, site))
        return x if bias is None or is_blank(bias) else x + bias

    # The two ends

    def positions(self, stack: Stack) -> Positions:
        if self.get(embeddings.COUNTING, STACKS[stack] + ".embedding") == "real tokens":
            return np.maximum(np.cumsum(~self.probe.padding(stack), axis=1) - 1, 0)
        return np.arange(self.probe.ids[stack].shape[1])[None]

    def added_to_tokens(self, stack: Stack) -> Float[ndarray, "#batch len d_model"]:
        site, index = STACKS[stack] + ".embedding", self.positions(stack)
        if self.get(embeddings.COUNTING, site) == "rows":
            index = np.arange(len(self.probe.ids[stack]))[:, None] + 0 * index
        added: ndarray = np.zeros((*index.shape, self.config.d_model), self.dtype)
        if (layout := self.get(embeddings.POSITIONS, site)) != "none":
            index = index + self.get(embeddings.OFFSET, site)
            if layout != "learned":
                span = int(index.min()), int(index.max()) + 1
                faults = (embeddings.BASE, embeddings.EXPONENT, embeddings.ROUNDING)
                formula = (self.get(fault, site) for fault in faults)
                table = embeddings.sinusoids(span, self.config.d_model, layout, *formula)
                added += table[index - span[0]]
            elif (learned := self.tensor(site + ".positions.weight")) is not None:
                added += learned.take(index, axis=0, mode="clip")
                added *= self.get(embeddings.POSITION_SCALE, site)
            if self.get(embeddings.SCALED_POSITIONS, site):
                added *= self.get(embeddings.TOKEN_SCALE, site)
        types = self.tensor(site + ".types.weight")
        return added if types is None else added + types[self.get(embeddings.SEGMENT, site)]

    def logits(self, x: States) -> Float[ndarray, "batch len columns"]:
        name = OUTPUT + ".weight"
        matrix, bias = self.table(name), self.tensor(OUTPUT + ".bias")
        logits = self.multiply(x, matrix if self.get(tensors.SOURCE, name) == name else matrix.T)
        if (scale := self.get(embeddings.LOGIT_SCALE, OUTPUT)) != 1:
            logits = logits * scale
        if bias is not None:
            logits = logits + bias * (scale if self.get(embeddings.SCALED_BIAS, OUTPUT) else 1)
        cap = self.get(embeddings.LOGIT_CAP, OUTPUT)
        return attention.capped(logits, cap) if cap else logits

    # The layers

    def stack(self, stack: Stack, states: dict[str, States]) -> States:
        site = STACKS[stack] + ".embedding"
        rows = self.table(site + ".tokens.weight").take(self.probe.ids[stack], axis=0, mode="wrap")
        x = rows.astype(self.dtype) * self.get(embeddings.TOKEN_SCALE, site)
        x = x + self.added_to_tokens(stack)
        if self.get(wiring.EMBEDDING_NORM, site + ".norm"):
            x = self.norm(site + ".norm", x)
        states["embedding"] = x
        for layer in sites.layers_of(self.config, stack):
            layer_input = x
            for sublayer in sublayers(self.config, stack):
                x = self.block(layer + f".{sublayer}", x, layer_input)
            states[str(layer.layer)] = states["unnormalised"] = x
        if self.get(wiring.FINAL_NORM, STACKS[stack] + ".norm"):
            x = self.norm(STACKS[stack] + ".norm", x)
        states["memory"] = x
        return x

    def block(self, site: Site, x: States, layer_input: States) -> States:
        """A sublayer with its residual sum and its norms."""
        norm, residual = site + "_norm", self.get(wiring.RESIDUAL, site)
        norm_first, silent = self.get(wiring.NORM_FIRST, site), self.is_silent(site)
        sandwich = self.get(wiring.SANDWICH, site, "none")
        if norm_first and silent and residual == "plain" and sandwich == "none":
            return x
        if silent:
            y = np.zeros_like(x)
        else:
            raw = layer_input if self.get(wiring.PARALLEL, site) else x
            h = self.norm(norm, raw) if norm_first else raw
            y = (self.attention if site.is_attention else self.feed_forward)(site, h, raw)
        if self.get(tensors.SKIPPED, site) and self.get(tensors.SKIPPED, norm):
            return x
        if sandwich == "sum":
            return self.norm(site + "_output_norm", x + y)
        if sandwich == "result":
            y = self.norm(site + "_output_norm", y)
        if residual == "normalised":
            return self.norm(norm, x) + y
        if residual == "after norm":
            return x + self.norm(norm, y)
        if residual == "twice":
            y = 2 * x + y
        elif residual != "none":
            y = y + (layer_input if residual == "layer input" else x)
        return y if norm_first else self.norm(norm, y)

    def is_silent(self, site: Site) -> bool:
        if self.get(tensors.SKIPPED, site):
            return True
        last = site + (
            ".experts.0.output" if (feed_forward.TOP_K, site) in self.values else ".output"
        )
        matrix, bias = self.tensor(last + ".weight"), self.tensor(last + ".bias")
        return matrix is not None and is_blank(matrix) and (bias is None or is_blank(bias))

    def feed_forward(self, site: Site, x: States, raw: States) -> States:
        count = self.get(feed_forward.TOP_K, site)
        if count is None:
            return self.dense(site, site, x)
        route = self.get(feed_forward.ROUTE, site)
        scores = self.linear(site + ".router", raw if route == "raw" else x)
        order = np.argsort(scores if route == "worst" else -scores, axis=-1)
        chosen = np.argsort(order, axis=-1) < count
        if count < scores.shape[-1] and site.stack == self.config.stacks[-1]:
            margin = np.ptp(np.take_along_axis(scores, order[..., count - 1 : count + 1], -1), -1)
            self.undecided |= margin < self.probe.tolerance * np.abs(scores).max(axis=-1)
        shares = feed_forward.shares(scores, chosen, self.get(feed_forward.SHARES, site))
        y = np.zeros_like(x)
        for index in range(scores.shape[-1]):
            expert, tokens = site + f".experts.{index}", chosen[..., index]
            share = shares[tokens][:, index, None]
            if route == "weights inputs":
                y[tokens] += self.dense(site, expert, share * x[tokens])
            else:
                y[tokens] += share * self.dense(site, expert, x[tokens])
        return y

    def dense(self, site: Site, maps: Site, x: ndarray) -> ndarray:
        activation = feed_forward.ACTIVATIONS[self.get(feed_forward.ACTIVATION, site)]
        hidden = self.linear(maps + ".hidden", x)
        if gating := self.get(feed_forward.GATE, site):
            hidden = feed_forward.GATES[gating](activation, self.linear(maps + ".gate", x), hidden)
        else:
            hidden = activation(hidden)
        y = self.linear(maps + ".output", hidden)
        return activation(y) if self.get(feed_forward.ACTIVATED_OUTPUT, site) else y

    # Attention

    def attention(self, site: Site, x: States, raw: States) -> States:
        inputs, origin = [x, x, x], site.key_stack
        if site.role == "cross_attention":
            faults = (attention.QUERIES, attention.KEYS, attention.VALUES)
            sources = [self.get(fault, site) for fault in faults]
            inputs = [x if name == "decoder" else self.memory(name, site) for name in sources]
            origin = "decoder" if sources[1] == "decoder" else origin
            if inputs[0].shape != x.shape or inputs[1].shape != inputs[2].shape:
                raise Impossible
        elif raw is not x and self.get(wiring.RAW_KEYS, site):
            inputs = [x, raw, raw]
        places = [self.positions(stack) for stack in (site.stack, origin, origin)]
        axes = (0, 1, 2)
        if self.get(attention.ACROSS_ROWS, site):
            axes, places = (1, 0, 2), [np.arange(len(x))[None]] * 3
        inputs = [source.transpose(axes) for source in inputs]
        if len(inputs[0]) != len(inputs[1]):
            raise Impossible
        parts = zip(("query", "key", "value"), inputs, places, strict=True)
        query, key, value = (self.heads(site, *part) for part in parts)
        reshaped = self.get(attention.KEYS_RESHAPED, site)
        scores = query @ (key.reshape(key.mT.shape) if reshaped else key.mT)
        self.multiplications += scores.size * (2 * query.shape[-1] + 100)  # the softmax is slow
        divisor = self.get(attention.DIVISOR, site)
        early, late = (1, divisor) if self.get(attention.LATE_DIVISION, site) else (divisor, 1)
        ahead = (places[1][:, None, :] - places[0][:, :, None])[:, None]
        weights = self.attend(site, self.adjusted(site, scores, early, ahead), origin, ahead)
        merged = attention.merge_heads(weights @ value / late, self.get(attention.MERGE, site))
        return self.linear(site + ".output", merged.transpose(axes))

    def memory(self, name: str, site: Site) -> States:
        """One of the encoder's states. The encoder runs only if something asks."""
        if not self._encoder_states:
            self.stack("encoder", self._encoder_states)
        name = str(site.layer) if name == "same layer" else name
        return self._encoder_states.get(name, self._encoder_states["unnormalised"])

    def heads(self, site: Site, part: str, x: States, positions: Positions) -> Heads:
        """Queries, keys or values, with one head for each head of the queries."""
        sharing = 1 if part == "query" else self.config.num_heads // self.config.kv_heads
        count, split = self.get(attention.HEADS, site) // sharing, self.get(attention.SPLIT, site)
        heads = attention.split_heads(self.linear(site + f".{part}", x), count, split)
        normed = "none" if part == "value" else self.get(attention.QK_NORM, site)
        if normed in ("plain", "whole", part):
            heads = self.norm(site + f".{part}_norm", heads, normed == "whole")
        if (pairing := self.get(rotary.ROTATION, site)) and part in self.get(rotary.ROTATED, site):
            heads = self.rotated(site, heads, positions, pairing)
        if normed == "late":
            heads = self.norm(site + f".{part}_norm", heads)
        if part in self.get(attention.GROUPING, site, ""):
            return np.tile(heads, (1, sharing, 1, 1))
        return heads if sharing == 1 else heads.repeat(sharing, axis=1)

    def rotated(self, site: Site, x: Heads, positions: Positions, pairing: str) -> Heads:
        width, base = self.get(rotary.WIDTH, site), self.get(rotary.BASE, site)
        if not 0 < width <= x.shape[-1]:
            raise Impossible
        if self.get(rotary.EXPONENT, site) == "d_model":
            base **= width / self.config.d_model
        frequencies = rotary.frequencies(width, base, self.get(rotary.SCALING, site))
        cos, sin = rotary.waves(positions, frequencies, self.get(rotary.ROUNDING, site))
        magnitude = self.get(rotary.MAGNITUDE, site)
        sin = sin * self.get(rotary.DIRECTION, site)
        self.multiplications += 500_000  # what its many small steps cost
        return rotary.rotate(x, cos * magnitude, sin * magnitude, pairing)

    def adjusted(self, site: Site, scores: Scores, divisor: float, ahead: ndarray) -> Scores:
        """The scores with their scale, their cap and their bias."""
        cap = self.get(attention.CAP, site)
        place = self.get(attention.CAP_PLACE, site) if cap else None
        scores = (attention.capped(scores, cap) if place == "unscaled" else scores) / divisor
        if place in ("plain", "hard"):
            scores = attention.capped(scores, cap, place == "hard")
        how = self.get(relative.BIAS, site, "none")
        if how != "none" and not is_blank(table := self.table(sites.relative_table(site.stack))):
            shifted = {"mirrored": -ahead, "one more": ahead + 1, "one less": ahead - 1}
            two_way = (site.stack == "encoder") != (how == "other buckets")
            farthest = self.get(relative.MAX_DISTANCE, site)
            rows = relative.buckets(shifted.get(how, ahead)[:, 0], two_way, len(table), farthest)
            scores += table[rows].transpose(0, 3, 1, 2) / (divisor if how == "unscaled" else 1)
        if self.get(relative.ALIBI, site):
            scores -= relative.alibi_slopes(scores.shape[1])[:, None, None] * np.abs(ahead)
        return scores

    def attend(self, site: Site, scores: Scores, origin: Stack, ahead: ndarray) -> Scores:
        padding = self.padding_mask(site, origin, scores.shape)
        future = masks.future_mask(scores.shape[2], scores.shape[3], self.get(masks.FUTURE, site))
        on_padding = self.get(masks.PADDING_EFFECT, site)
        on_future = self.get(masks.FUTURE_EFFECT, site, "hides")
        join = self.get(masks.JOIN, site)
        if join == "both":
            padding = future = padding & future
        if on_padding == on_future and join != "sum":
            applied = [(padding | future, on_padding)]
        else:
            applied = [(padding, on_padding), (future, on_future)]
        window = self.get(masks.WINDOW, site)
        hidden = np.abs(ahead) >= window if window else masks.NOTHING_HIDDEN
        dropped = None
        for mask, effect in applied:
            if effect == "hides":
                hidden = hidden | mask
            elif effect == "after softmax":
                dropped = mask if dropped is None else dropped | mask
            else:
                scores = np.where(mask, masks.LEAKS[effect](scores), scores)
        if (cap := self.get(attention.CAP, site)) and self.get(
            attention.CAP_PLACE, site
        ) == "masked":
            scores = attention.capped(np.where(hidden, -np.inf, scores), cap)
            hidden = masks.NOTHING_HIDDEN
        over, empty = self.get(attention.SOFTMAX, site), self.get(masks.EMPTY_ROW, site)
        weights = masks.softmax(scores, hidden, future, over, empty)
        return weights if dropped is None else weights * ~dropped

    def padding_mask(self, site: Site, origin: Stack, shape: tuple[int, ...]) -> Hidden:
        how, pad_id = self.get(masks.PADDING, site), self.get(masks.PAD_ID, site)
        other: dict[Stack, Stack] = {"encoder": "decoder", "decoder": "encoder"}
        origin = other[origin] if how == "other stack" else origin
        if origin not in self.probe.ids:
            raise Impossible
        if isinstance(pad_id, str):
            pad_id = self.config.pad_id(origin if pad_id == "own" else other[origin])
        mask = masks.padding_mask(self.probe.ids[origin] == pad_id, how)
        if any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
            raise Impossible
        return mask
