"""The layout of the data-flow diagram: a column of boxes for each stack, read downwards."""

from collections.abc import Iterator
from dataclasses import dataclass

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import Layer, LayerGroup, Sublayer, layer_groups, widths
from triptych_specs.options import CLASSIC, MODERN, require_options
from triptych_specs.shapes import Step

OPTIONS = CLASSIC | MODERN

_TITLE_HEIGHT, _LINE_HEIGHT, _PADDING, _GAP, _FRAME_MARGIN = 22, 17, 7, 18, 16


@dataclass(frozen=True)
class Box:
    title: str
    lines: tuple[str, ...]  # a shape, and what is particular to this part
    part: str  # for its colour
    top: int

    @property
    def height(self) -> int:
        return _TITLE_HEIGHT + (_PADDING + _LINE_HEIGHT * len(self.lines) if self.lines else 0)

    @property
    def bottom(self) -> int:
        return self.top + self.height


@dataclass(frozen=True)
class Frame:
    """Around one layer, which stands for `count` of its kind."""

    top: int
    bottom: int
    count: int


class Column:
    def __init__(self, config: TransformerConfig, stack: Stack, steps: list[Step]) -> None:
        require_options(config, OPTIONS, "the diagram")
        self.stack = stack
        self.boxes: list[Box] = []
        self.frames: list[Frame] = []
        self.residuals: list[tuple[int, int]] = []  # where each leaves the flow, and joins it
        self.crosses: list[Box] = []
        self._config, self._steps, self._y = config, {step.name: step for step in steps}, 4
        self._norm = "RMSNorm" if config.norm == "rms" else "Norm"

        embedding = self._steps[f"{stack}.embedding"]
        self._batch, self._length = embedding.input
        states = str(list(embedding.output))
        ids = "Source ids" if stack == "encoder" else "Target ids"
        self._add(ids, "data", str(list(embedding.input)))
        adds_positions = config.positions.startswith(("sinusoidal", "learned"))
        title = "Tokens + positions" if adds_positions else "Tokens"
        self._add("Embeddings" if "types" in embedding.weights else title, "embedding", states)
        if config.embedding_norm:
            self._add(self._norm, "layer_norm")
        for group in layer_groups(config, stack):
            self._add_layer(group)
        if config.final_norm:
            self._add(self._norm, "layer_norm")
        if stack == "decoder":
            matrix = f"W {[config.d_model, config.vocab_size(stack)]}"
            self._add("Linear (tied)" if config.ties_output else "Linear", "output", matrix)
            self._add("Logits", "data", str(list(self._steps["output"].output)))
        else:
            self._add("Memory" if config.has_decoder else "States", "data", states)

    def _add_layer(self, group: LayerGroup) -> None:
        config, top = self._config, self._y - _GAP // 4
        self._y += _FRAME_MARGIN + _GAP // 2
        for index, sublayer in enumerate(group.layer.sublayers):
            start = self._y - _GAP * 2 // 3
            if config.norm_first:
                reads = ["of the layer's input"] if config.parallel_sublayers and index else []
                self._add(self._norm, "layer_norm", *reads)
            if sublayer.name == "feed_forward":
                self._add_feed_forward(sublayer)
            else:
                self._add_attention(group.layer, sublayer)
            if config.sandwich_norm:
                self._add(self._norm, "layer_norm")
            add = self._add("Add" if config.norm_first else "Add & norm", "layer_norm")
            self.residuals.append((start, add.top + add.height // 2))
        self.frames.append(Frame(top, self._y - _GAP + _FRAME_MARGIN, group.count))
        self._y += _FRAME_MARGIN

    def _add_attention(self, layer: Layer, sublayer: Sublayer) -> None:
        shape = str(list(self._steps[f"{self.stack}.layers.0.{sublayer.name}.weights"].output))
        lines = shape, *self._attention_notes(layer, sublayer)
        if sublayer.name == "cross_attention":
            self.crosses.append(self._add("Cross-attention", "attention", *lines))
        else:
            title = "Self-attention" if self.stack == "encoder" else "Masked self-attention"
            self._add(title, "attention", *lines)

    def _attention_notes(self, layer: Layer, sublayer: Sublayer) -> Iterator[str]:
        config = self._config
        if config.kv_heads < config.num_heads:
            yield f"key heads: {config.kv_heads}"
        if any(norm.width == "d_head" for norm in sublayer.norms):
            yield "Q and K normed"
        if sublayer.name == "self_attention":
            if layer.rotation:
                yield "Q and K rotated"
            if config.positions == "relative":
                yield "relative bias"
            if layer.window:
                yield f"window of {layer.window:,}"

    def _add_feed_forward(self, sublayer: Sublayer) -> None:
        config, maps = self._config, {x.name: x for x in sublayer.expert_maps or sublayer.maps}
        hidden = [self._batch, self._length, widths(config)[maps["hidden"].d_out]]
        notes = ["gated"] if "gate" in maps else []
        if sublayer.expert_maps:
            notes.append(f"{config.experts_per_token} of {config.num_experts} experts")
        self._add("Feed-forward", "feed_forward", str(hidden), *notes)

    def _add(self, title: str, part: str, *lines: str) -> Box:
        self.boxes.append(Box(title, lines, part, self._y))
        self._y = self.boxes[-1].bottom + _GAP
        return self.boxes[-1]
