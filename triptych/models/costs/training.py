"""The memory of a device, when a model is trained in the ways that large ones are."""

from dataclasses import dataclass

from triptych.models.costs.activations import Activations, saved_activations, working_bytes
from triptych.models.costs.formulas import BYTES_PER_NUMBER
from triptych.models.costs.state import state_bytes, states_of
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters, layer_items, outer_items, symbol_values
from triptych_specs.layers import layer_groups

USES = ("inference", "training")

Sizes = tuple[TransformerConfig, int, int, int]  # with the batch size and the two lengths

_HELD_FOR_INFERENCE = ("weights", "gathered_weights", "kv_cache")


@dataclass(frozen=True)
class Setup:
    """With its defaults, the PyTorch model as written, on one device."""

    mixed_precision: bool = False  # beside 16-bit weights, Adam updates a copy in float32
    fused_attention: bool = False  # no matrix of scores is ever whole
    recompute: bool = False  # a layer keeps its input, and runs again going backward
    devices: int = 1  # each holds a share of the state, and has a batch of its own

    def activations(self, sizes: Sizes, dtype: str) -> Activations:
        return saved_activations(*sizes, dtype, self.fused_attention, self.recompute)

    def shares(self, parameters: int, dtype: str) -> dict[str, int]:
        """What each device holds of the weights and of all that goes with them."""
        weights, wide = (parameters * BYTES_PER_NUMBER[x] for x in (dtype, "float32"))
        master = wide if self.mixed_precision and weights < wide else 0
        held = {"weights": weights, "gradients": weights, "adam_state": 2 * (master or weights)}
        return {
            use: -(-n // self.devices) for use, n in (held | {"master_weights": master}).items()
        }

    def held_bytes(self, sizes: Sizes, dtype: str, towers: int = 0) -> dict[str, int]:
        """On each device, by use. `towers` are parameters beside those of the config."""
        config = sizes[0]
        gathered = max(largest_units(config)) * BYTES_PER_NUMBER[dtype] if self.devices > 1 else 0
        return {
            **self.shares(count_parameters(config).total + towers, dtype),
            "gathered_weights": gathered,
            "kv_cache": state_bytes(states_of(config), *sizes[1:], dtype).total(),
            "activations": self.activations(sizes, dtype).total,
        }

    def peak_bytes(self, sizes: Sizes, dtype: str, towers: int = 0) -> dict[str, int]:
        """The most that inference and training each hold at once."""
        held = self.held_bytes(sizes, dtype, towers)
        working = working_bytes(*sizes, dtype, self.fused_attention)
        # What is gathered has a whole gradient too, until that is shared out.
        training = sum(held.values()) - held["kv_cache"] + held["gathered_weights"]
        inference = sum(held[use] for use in _HELD_FOR_INFERENCE)
        return {"inference": working + inference, "training": working + training}


def largest_units(config: TransformerConfig) -> tuple[int, int]:
    """The parameters of the largest layer and of the largest table, which are needed whole."""
    values = symbol_values(config)
    groups = (group for stack in config.stacks for group in layer_groups(config, stack))
    layers = (sum(x.tally.total.evaluate(values) for x in layer_items(g.layer)) for g in groups)
    return max(layers), max(x.tally.total.evaluate(values) for x in outer_items(config))
