"""The layout of the data-flow diagram: a column of boxes for each stack, read downwards."""

from dataclasses import dataclass

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import LayerGroup, layer_groups
from triptych_specs.parts.description import Part
from triptych_specs.shapes import Step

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
        for index, part in enumerate(group.layer.sublayers):
            start, (before, after) = self._y - _GAP * 2 // 3, group.layer.norms_around(part)
            if before:
                reads = ["of the layer's input"] if config.parallel_sublayers and index else []
                self._add(self._norm, "layer_norm", *reads)
            self._add_part(group, part)
            if after and not config.normalizes_sums:
                self._add(self._norm, "layer_norm")
            add = self._add("Add & norm" if config.normalizes_sums else "Add", "layer_norm")
            self.residuals.append((start, add.top + add.height // 2))
        self.frames.append(Frame(top, self._y - _GAP + _FRAME_MARGIN, group.count))
        self._y += _FRAME_MARGIN

    def _add_part(self, group: LayerGroup, part: Part) -> None:
        source = self._steps.get("encoder.embedding")
        call = group.layer.call(part, self._batch, source.input[1] if source else 0, self._length)
        title, lines = part.title, (str(list(part.inner_shape(call))), *part.notes())
        if part.name == "cross_attention":
            self.crosses.append(self._add("Cross-attention", "attention", *lines))
            return
        if title == "Attention":
            title = "Self-attention" if self.stack == "encoder" else "Masked self-attention"
        self._add(title, "feed_forward" if part.name == "feed_forward" else "attention", *lines)

    def _add(self, title: str, part: str, *lines: str) -> Box:
        self.boxes.append(Box(title, lines, part, self._y))
        self._y = self.boxes[-1].bottom + _GAP
        return self.boxes[-1]
