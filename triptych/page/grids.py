"""Masks and attention maps: grids of queries by keys, labelled with tokens."""

import base64
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from triptych.models.running.backends import get_backend
from triptych.models.running.batches import Batch
from triptych.models.text.tokenization import Tokenizer
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import describe_layers

Attention = dict[str, Float[np.ndarray, "heads queries keys"]]  # of the first row, by step

MOST_TOKENS = 64
LEVELS_PER_LOG = 1000  # so that a weight keeps three digits, however small it is
_NOT_A_NUMBER = 2**16 - 1
_MOST_WEIGHTS = 1_200_000  # two bytes each, and a third more as base64: the page stays under 5 MB
_MASK_TOKENS, _MASK_PADDING = 5, 2
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"

# The stack and sublayer of each attention: its title, and the stack that its keys come from.
_ATTENTIONS: dict[tuple[Stack, str], tuple[str, Stack]] = {
    ("encoder", "self_attention"): ("Encoder", "encoder"),
    ("decoder", "self_attention"): ("Decoder", "decoder"),
    ("decoder", "cross_attention"): ("Decoder to encoder", "encoder"),
}


@dataclass(frozen=True)
class MaskGrid:
    title: str
    labels: list[str]
    hidden: list[list[bool]]


@dataclass(frozen=True)
class AttentionMaps:
    title: str
    layers: list[int]  # those that have attention
    queries: list[str]
    keys: list[str]
    weights: Float[np.ndarray, "layers heads queries keys"]
    is_cut: bool

    @property
    def encoded(self) -> str:
        """For page.js: 0 stands for exactly 0, and level n for exp((1 - n) / LEVELS_PER_LOG)."""
        logs = np.log(np.where(self.weights > 0, self.weights, 1))
        levels = np.rint(1 - LEVELS_PER_LOG * logs).clip(1, _NOT_A_NUMBER - 1) * (self.weights > 0)
        levels[np.isnan(self.weights)] = _NOT_A_NUMBER
        return base64.b64encode(levels.astype("<u2").tobytes()).decode()


def label_tokens(batch: Batch, tokenizer: Tokenizer | None) -> dict[Stack, list[str]]:
    """The first row's tokens, without its padding. With no tokenizer, their ids."""
    labels: dict[Stack, list[str]] = {}
    sides: tuple[tuple[Stack, str], ...] = (("encoder", "src"), ("decoder", "tgt"))
    for stack, side in sides:
        if side in batch.arguments:
            ids = batch.arguments[side][0][~getattr(batch, f"{side}_padding")[0]].tolist()
            is_target = stack == "decoder"
            labels[stack] = _pieces(ids, tokenizer, is_target) if tokenizer else [*map(str, ids)]
    return labels


def mask_grids(tokens: Sequence[str], has_decoder: bool) -> list[MaskGrid]:
    """The masks that NumPy's implementation makes for the first tokens, with padding after them."""
    real = list(tokens[:_MASK_TOKENS])
    ids, labels = np.array([[1] * len(real) + [0] * _MASK_PADDING]), real + ["pad"] * _MASK_PADDING
    impl, size = get_backend("numpy").module(), len(labels)
    padding, combined = impl.create_masks(ids, ids)
    masks = {"Padding": padding}
    if has_decoder:
        masks |= {"Future": impl.create_future_mask(size), "Combined": combined}
    return [
        MaskGrid(title, labels, np.broadcast_to(mask[0, 0], (size, size)).tolist())
        for title, mask in masks.items()
    ]


def attention_maps(weights: Attention, labels: dict[Stack, list[str]]) -> list[AttentionMaps]:
    heads = sum(len(layer) for layer in weights.values())
    most = max(min(MOST_TOKENS, math.isqrt(_MOST_WEIGHTS // max(heads, 1))), 1)
    maps = []
    for (stack, sublayer), (title, key_stack) in _ATTENTIONS.items():
        pattern = rf"{stack}\.layers\.(\d+)\.{sublayer}\.weights"
        found = ((re.fullmatch(pattern, step), value) for step, value in weights.items())
        if layers := {int(match[1]): value for match, value in found if match}:
            queries, keys = labels[stack][:most], labels[key_stack][:most]
            shown = np.stack([x[:, : len(queries), : len(keys)] for x in layers.values()])
            is_cut = max(len(labels[stack]), len(labels[key_stack])) > most
            maps.append(AttentionMaps(title, list(layers), queries, keys, shown, is_cut))
    return maps


def layers_without_maps(config: TransformerConfig) -> dict[str, list[int]]:
    """By the title of their mixer."""
    layers: dict[str, list[int]] = {}
    for index, layer in enumerate(describe_layers(config, config.stacks[-1])):
        if "weights" not in (mixer := layer.sublayers[0]).kernel_results:
            layers.setdefault(mixer.title, []).append(index)
    return layers


def _pieces(ids: list[int], tokenizer: Tokenizer, is_target: bool) -> list[str]:
    """Byte-level tokens that split a character are each labelled with all of it: "猫 1/2"."""
    labels: list[str] = []
    while (start := len(labels)) < len(ids):
        text, end = tokenizer.piece(ids[start], is_target), start + 1
        while text.endswith(_HALF_A_CHARACTER) and end < len(ids):
            end += 1
            text = tokenizer.decode(ids[start:end])
        text, count = text.strip(" ") or "␣", end - start
        labels += [f"{text} {n + 1}/{count}" for n in range(count)] if count > 1 else [text]
    return labels
