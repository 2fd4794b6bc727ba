"""A built model as a port: our weights go into its tensors, and then it is called."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from triptych.checking.knobs import Variant, layer_sites
from triptych.checking.modules.inventory import Call, Subject
from triptych.checking.modules.slots import Slot, fill
from triptych.checking.port import Port, as_numpy
from triptych.checking.probes import is_blank, neutral
from triptych.running.batches import Ids
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.counts import ParameterCount, part_of
from triptych_specs.errors import InputError
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weights


def output_of(result: Any) -> Any:
    """The logits or states, out of a tuple such as (logits, loss) or a Hugging Face output."""
    if isinstance(result, Mapping):
        for key in ("output", "logits", "last_hidden_state"):
            if key in result:
                return result[key]
        raise InputError("`call` must return the logits or states, not a dict")
    if isinstance(result, tuple | list):
        return next((item for item in result if len(getattr(item, "shape", ())) == 3), result)
    return result


@dataclass(frozen=True)
class Adapter:
    subject: Subject
    call: Call
    sides: tuple[Stack, ...]  # the arguments through which a single stack takes its ids
    config: TransformerConfig
    slots: dict[str, Slot] = field(default_factory=dict)
    for_inference: bool = False

    @property
    def port(self) -> Port:
        return Port(self.forward, follows_config=False, constrain=self.constrain)

    @property
    def aliases(self) -> dict[str, str]:
        """Our weights that share a tensor of theirs with an earlier one, and that one's name."""
        first: dict[Slot, str] = {}
        names = [name for name in weight_shapes(self.config) if name in self.slots]
        owners = {name: first.setdefault(self.slots[name], name) for name in names}
        return {name: owner for name, owner in owners.items() if name != owner}

    @property
    def headless(self) -> bool:
        """Whether the model returns the decoder's states, so that we add the output layer."""
        return "output.weight" in weight_shapes(self.config) and "output.weight" not in self.slots

    @property
    def scalars(self) -> list[str]:
        """The gains and biases of norms that have one number for all the features."""
        return [name for name, slot in self.slots.items() if "norm." in name and slot[0].size == 1]

    def constrain(self, weights: Weights) -> Weights:
        """A tensor that the model lacks is neutral. It is no fault to share a table."""
        held = {*self.slots, "output.weight"}
        weights = {n: w if n in held else neutral(n, w) for n, w in weights.items()}
        for name in self.scalars:
            if not is_blank(weights[name]):
                weights[name] = np.full_like(weights[name], weights[name][0])
        tables = {name: owner for name, owner in self.aliases.items() if ".embedding." in name}
        return weights | {name: weights[owner] for name, owner in tables.items()}

    def forward(
        self, config: TransformerConfig, weights: Weights, src: Ids | None, tgt: Ids | None
    ) -> Any:
        aliases = self.aliases
        self.subject.load(fill({n: s for n, s in self.slots.items() if n not in aliases}, weights))
        if len(config.stacks) == 1:
            ids = tgt if src is None else src
            src, tgt = (ids if side in self.sides else None for side in ("encoder", "decoder"))
        run = self.subject.run_for_inference if self.for_inference else self.subject.run
        output = output_of(run(self.call, src, tgt))
        if self.headless:
            return as_numpy(output, "output") @ weights["output.weight"]
        return output

    def visible_differences(self) -> Variant:
        """What the pairing shows with no experiment: repeated modules, and norms that one lacks."""
        aliases = {name: owner for name, owner in self.aliases.items() if ".embedding." not in name}
        variant: dict[tuple[str, str], Any] = {}
        for stack in self.config.stacks:
            for first, layer in itertools.combinations(layer_sites(self.config, stack), 2):
                own = [name for name in self.slots if name.startswith(f"{layer}.")]
                if all(aliases.get(name) == name.replace(layer, first, 1) for name in own):
                    variant["layer", layer] = first
                    aliases = {name: owner for name, owner in aliases.items() if name not in own}
            for knob, site in (("final_norm", "norm"), ("embedding_norm", "embedding.norm")):
                if getattr(self.config, knob) and f"{stack}.{site}.weight" not in self.slots:
                    variant[knob, f"{stack}.{site}"] = False
        return variant | {("source", name): owner for name, owner in aliases.items()}

    def with_slots(self, changes: Mapping[str, Slot]) -> "Adapter":
        return replace(self, slots=self.slots | dict(changes))

    def count(self) -> ParameterCount:
        """Their parameters that the call uses, by part. A shared tensor counts once."""
        parts: Counter[str] = Counter()
        first_names: dict[Any, str] = {}
        for name in weight_shapes(self.config):
            for piece in self.slots.get(name, ()):
                first_names.setdefault(piece.tensor, name)
        for tensor, name in first_names.items():
            parts[part_of(name.rpartition(".")[0])] += int(np.prod(tensor.shape))
        return ParameterCount(**parts)
