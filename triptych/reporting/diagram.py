"""The layout of the data-flow diagram: a column of boxes for each stack, read downwards."""

from dataclasses import dataclass

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.shapes import Shape, Step, sublayers

BOX_HEIGHT = 46
_NORM_HEIGHT, _GAP, _FRAME_MARGIN = 22, 18, 16


@dataclass(frozen=True)
class Box:
    title: str
    shape: str
    part: str  # for its colour
    top: int
    height: int

    @property
    def bottom(self) -> int:
        return self.top + self.height


class Column:
    def __init__(self, config: TransformerConfig, stack: Stack, steps: list[Step]) -> None:
        self.stack, self.depth = stack, config.num_layers(stack)
        self.boxes: list[Box] = []
        self.residuals: list[tuple[int, int]] = []  # where each leaves the flow, and joins it
        self.cross: Box | None = None
        self._config, self._steps, self._y = config, {step.name: step for step in steps}, 4

        embedding = self._steps[f"{stack}.embedding"]
        self._add("Source ids" if stack == "encoder" else "Target ids", "data", embedding.input)
        has_types = "types" in embedding.weights
        self._add(
            "Embeddings" if has_types else "Tokens + positions", "embedding", embedding.output
        )
        if config.embedding_norm:
            self._add("Norm", "layer_norm")
        self._add_layer()
        if config.final_norm:
            self._add("Norm", "layer_norm")
        if stack == "decoder":
            tied = " (tied)" if config.tie_embeddings != "none" else ""
            self._add(f"Linear{tied}", "output", (config.d_model, config.vocab_size(stack)), "W ")
            self._add("Logits", "data", self._steps["output"].output)
        else:
            self._add("Memory" if config.has_decoder else "States", "data", embedding.output)

    def _add_layer(self) -> None:
        top = self._y - _GAP // 4
        self._y += _FRAME_MARGIN + _GAP // 2
        for sublayer in sublayers(self._config, self.stack):
            name, start = f"{self.stack}.layers.0.{sublayer}", self._y - _GAP * 2 // 3
            if self._config.norm_first:
                self._add("Norm", "layer_norm")
            if sublayer == "feed_forward":
                hidden = self._steps[f"{name}.hidden"].output
                self._add("Feed-forward", "feed_forward", hidden)
            else:
                own = "Self-attention" if self.stack == "encoder" else "Masked self-attention"
                title = "Cross-attention" if sublayer == "cross_attention" else own
                box = self._add(title, "attention", self._steps[f"{name}.weights"].output)
                self.cross = box if sublayer == "cross_attention" else self.cross
            add = self._add("Add" if self._config.norm_first else "Add & norm", "layer_norm")
            self.residuals.append((start, add.top + add.height // 2))
        self.frame = (top, self._y - _GAP + _FRAME_MARGIN)
        self._y += _FRAME_MARGIN

    def _add(self, title: str, part: str, shape: Shape = (), prefix: str = "") -> Box:
        height = BOX_HEIGHT if shape else _NORM_HEIGHT
        self.boxes.append(
            Box(title, f"{prefix}{list(shape)}" if shape else "", part, self._y, height)
        )
        self._y += height + _GAP
        return self.boxes[-1]
