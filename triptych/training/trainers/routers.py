"""The routers of a model with experts, watched while it reads a batch, in either framework."""

from types import ModuleType
from typing import Generic, TypeVar

from triptych_specs.config import TransformerConfig
from triptych_specs.layers import each_part
from triptych_specs.tracing import Array, module_at, watched
from triptych_specs.training import PackedBatch

Model = TypeVar("Model")


def has_routers(config: TransformerConfig) -> bool:
    return any(layer.config.num_experts for _, layer, _ in each_part(config, *config.stacks))


class Routers(Generic[Model]):
    """Run the batch through `model`, then ask. `balancing` is the implementation's module."""

    def __init__(
        self, model: Model, config: TransformerConfig, batch: PackedBatch, balancing: ModuleType
    ) -> None:
        self._unwatched, self._batch, self._balancing = model, batch, balancing
        self._per_token = config.experts_per_token
        self._seen: dict[str, tuple[Array, Array]] = {}  # each layer's logits, and its real tokens
        self.model: Model = watched(model, self._note)

    def choices(self) -> Array:
        count = self._balancing.count_choices
        return sum(count(*seen, self._per_token) for seen in self._seen.values())

    def loss(self, choices: Array | None) -> Array:
        """Where this batch is a part of a larger one, `choices` are those of the whole."""
        loss, choices = (
            self._balancing.balancing_loss,
            self.choices() if choices is None else choices,
        )
        return sum(loss(*seen, choices, self._per_token) for seen in self._seen.values())

    def tokens_by_expert(self) -> dict[str, Array]:
        """For each layer, how many tokens each expert really read."""
        counts = {}
        for layer, (logits, real) in self._seen.items():
            shares = module_at(self._unwatched, f"{layer}.feed_forward.routing")(logits)
            counts[layer] = ((shares != 0) & real[..., None]).sum((0, 1))
        return counts

    def _note(self, name: str, value: Array) -> None:
        layer, is_router, _ = name.partition(".feed_forward.router")
        rows = self._batch.src if name.startswith("encoder") else self._batch.tgt
        if is_router and rows:
            self._seen[layer] = value, rows.sentences != 0
