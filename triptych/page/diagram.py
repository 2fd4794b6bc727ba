"""The layout of the data-flow diagram: a column of boxes for each stack, read downwards."""

from dataclasses import dataclass

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.counts import part_of
from triptych_specs.layers import LayerGroup, layer_groups
from triptych_specs.parts.description import Call, Part, Step
from triptych_specs.parts.ends import output_maps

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
        self.boxes: list[Box] = []
        self.frames: list[Frame] = []
        self.residuals: list[tuple[int, int]] = []  # where each leaves the flow, and joins it
        self.crosses: list[Box] = []
        self.shown: list[str] = []  # the traced values whose shapes stand in the sublayers' boxes
        self._y, self._norm = 4, "RMSNorm" if config.norm == "rms" else "Norm"

        embedding = next(step for step in steps if step.name == f"{stack}.embedding")
        rows, length = embedding.input
        self._call, self._across = Call(rows, length, length), Call(rows, length, steps[0].input[1])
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
        if stack != config.stacks[-1]:
            self._add("Memory", "data", states)
            return
        for linear in (maps := output_maps(config)):
            tied = " (tied)" * (config.predicts_tokens and config.ties_output)
            title = str(linear.label).capitalize() + tied
            self._add(title, "output", f"W {[linear.d_in.size, linear.d_out.size]}")
        self._add("Logits" if maps else "States", "data", str(list(steps[-1].output)))

    def _add_layer(self, group: LayerGroup) -> None:
        config, top = group.layer.config, self._y - _GAP // 4
        self._y += _FRAME_MARGIN + _GAP // 2
        for index, part in enumerate(group.layer.sublayers):
            start, (before, after) = self._y - _GAP * 2 // 3, group.layer.norms_around(part)
            if before:
                reads = ["of the layer's input"] if config.parallel_sublayers and index else []
                self._add(self._norm, "layer_norm", *reads)
            self._add_part(part, group.layer.stack)
            if after and not config.normalizes_sums:
                self._add(self._norm, "layer_norm")
            add = self._add("Add & norm" if config.normalizes_sums else "Add", "layer_norm")
            self.residuals.append((start, add.top + add.height // 2))
        self.frames.append(Frame(top, self._y - _GAP + _FRAME_MARGIN, group.count))
        self._y += _FRAME_MARGIN

    def _add_part(self, part: Part, stack: Stack) -> None:
        """With the shape of what its kernel gives last, or else of its first step."""
        is_cross = part.name == "cross_attention"
        steps = part.steps(self._across if is_cross else self._call)
        step = next((x for x in steps if (x.name,) == part.kernel_results[-1:]), steps[0])
        own = "Masked self-attention" if stack == "decoder" else "Self-attention"
        title = part.title.replace("Attention", "Cross-attention" if is_cross else own)
        box = self._add(title, part_of(part.name), str(list(step.output)), *part.notes())
        self.shown.append(f"`{step.name}` in {part.title.lower()}")
        if is_cross:
            self.crosses.append(box)

    def _add(self, title: str, part: str, *lines: str) -> Box:
        self.boxes.append(Box(title, lines, part, self._y))
        self._y = self.boxes[-1].bottom + _GAP
        return self.boxes[-1]
