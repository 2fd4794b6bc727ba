"""A built model as a port: our weights go into its tensors, and then it is called."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from triptych.models.running.batches import Ids
from triptych.verify.check import sites
from triptych.verify.check.faults import tensors, wiring
from triptych.verify.check.faults.fault import Key, Variant
from triptych.verify.check.modules.calling import BOTH, Caller
from triptych.verify.check.modules.flow import Tensor
from triptych.verify.check.modules.placement import Piece, Placement, size
from triptych.verify.check.port import SIZES, Port, as_numpy
from triptych.verify.check.probes import is_blank, neutral, repeated
from triptych.verify.check.sites import Site
from triptych.verify.user_models.arrays import Array
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount, part_of
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weight, Weights

_ZERO = np.zeros(1, np.float32)


@dataclass(frozen=True)
class Adapter:
    caller: Caller
    config: TransformerConfig
    placements: dict[str, Placement]
    meant: frozenset[str] = frozenset()
    shared_by_heads: tuple[Site, ...] = ()
    # What each tensor of theirs holds now. All the adapters of a model share this.
    written: dict[str, dict[Piece, Weight]] = field(default_factory=dict, compare=False)

    @property
    def port(self) -> Port:
        caller = self.caller
        return Port(
            self.forward,
            is_model=True,
            meant=self.meant,
            constrain=self.constrain,
            sizes=(caller.sizes,) if caller.max_len else SIZES,
            ways_to_stop_dropout=caller.model.ways_to_stop_dropout,
        )

    @cached_property
    def paired(self) -> dict[str, Placement]:
        """The placements of the weights that the config has, in its order."""
        return {n: self.placements[n] for n in weight_shapes(self.config) if n in self.placements}

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Our weights that share a tensor of theirs with an earlier one, and that one's name."""
        first: dict[Placement, str] = {}
        owners = {name: first.setdefault(place, name) for name, place in self.paired.items()}
        return {name: owner for name, owner in owners.items() if name != owner}

    @cached_property
    def tied(self) -> dict[str, str]:
        """The aliases that are no fault: tables, and one norm that feeds parallel sublayers."""

        def is_parallel_norm(name: Site, owner: Site) -> bool:
            is_near = (name.stack, name.layer) == (owner.stack, owner.layer)
            return self.config.parallel_sublayers and is_near and "norm." in name

        return {
            name: owner
            for name, owner in self.aliases.items()
            if name.endswith(("positions.weight", "embedding.norm.weight", "embedding.norm.bias"))
            or "relative_bias" in name
            or is_parallel_norm(Site(name), Site(owner))
        }

    @property
    def headless(self) -> bool:
        """Whether the model returns the decoder's states, so that we add the output layer."""
        return self.config.has_decoder and "output.weight" not in self.placements

    @cached_property
    def scalars(self) -> list[str]:
        """The gains and biases of norms that have one number for all the features."""
        return [name for name, place in self.paired.items() if "norm." in name and size(place) == 1]

    def constrain(self, weights: Weights) -> Weights:
        """The nearest weights that the model can hold. A tensor that it lacks is neutral."""
        held = {*self.placements, "output.weight"}
        weights = {n: w if n in held else neutral(n, w) for n, w in weights.items()}
        shared = tuple(
            f"{site}.{role}." for site in self.shared_by_heads for role in tensors.PROJECTIONS[:3]
        )
        heads, d_head = self.config.num_heads, self.config.d_head
        for name, weight in weights.items():
            if is_blank(weight):
                continue
            if name in self.scalars:
                weights[name] = np.full_like(weight, weight[0])
            elif name.startswith(shared) and weight.ndim == 1:
                weights[name] = np.tile(weight[:d_head], heads)
            elif name.startswith(shared):
                weights[name] = np.kron(np.eye(heads, dtype=np.float32), weight[:d_head, :d_head])
        return weights | {name: weights[owner] for name, owner in self.tied.items()}

    def forward(
        self, config: TransformerConfig, weights: Weights, src: Ids | None, tgt: Ids | None
    ) -> Array:
        self._load(weights)
        if len(config.stacks) == 1:
            ids = tgt if src is None else src
            src, tgt = (ids if side in self.caller.sides else None for side in BOTH)
        output = self.caller(src, tgt)
        if not self.headless:
            return output
        logits = as_numpy(output, "your model's output") @ weights["output.weight"]
        return repeated(logits, (*logits.shape[:2], config.vocab_size("decoder")))

    def _load(self, weights: Weights) -> None:
        """A tensor is rewritten only if it is to hold other weights than it does."""
        spare = [name for name in self.placements if name.endswith("bias") and name not in weights]
        wanted: dict[str, dict[Piece, Weight]] = {}
        for name, weight in (weights | dict.fromkeys(spare, _ZERO)).items():
            for piece in self.placements.get(name, ()) if name not in self.aliases else ():
                wanted.setdefault(piece.tensor.path, {})[piece] = weight
        places = self.placements.values()
        shares = {piece: (i, len(place)) for place in places for i, piece in enumerate(place)}
        for path, pieces in wanted.items():
            old = self.written.get(path, {})
            if old.keys() != pieces.keys() or any(old[x] is not pieces[x] for x in pieces):
                self.caller.model.rewrite(path, partial(_write, pieces, shares))
                self.written[path] = pieces

    def visible_differences(self) -> Variant:
        """What the pairing shows with no experiment: repeated modules, and norms that one lacks."""
        config, paired = self.config, self.paired
        aliases = {name: owner for name, owner in self.aliases.items() if name not in self.tied}
        variant: dict[Key, object] = {}
        for stack in config.stacks:
            for first, layer in itertools.combinations(sites.layers_of(config, stack), 2):
                own = [name for name in paired if name.startswith(f"{layer}.")]
                if all(aliases.get(name) == name.replace(layer, first, 1) for name in own):
                    variant[tensors.LAYER, layer] = first
                    aliases = {name: owner for name, owner in aliases.items() if name not in own}
        for fault in (wiring.FINAL_NORM, wiring.EMBEDDING_NORM):
            lacking = [site for site in fault.sites(config) if f"{site}.weight" not in paired]
            if len(lacking) < len(config.stacks):
                variant |= {(fault, site): False for site in lacking}
        return variant | {(tensors.SOURCE, Site(n)): Site(owner) for n, owner in aliases.items()}

    def with_placements(self, changes: Mapping[str, Placement]) -> "Adapter":
        return replace(
            self, placements={n: x for n, x in (self.placements | {**changes}).items() if x}
        )

    def with_settings(self, **settings: object) -> "Adapter":
        return replace(self, config=self.config.replace(**settings))

    def count(self) -> ParameterCount:
        """Their parameters that the call uses, by part. A shared tensor counts once."""
        first_names: dict[Tensor, str] = {}
        for name, placement in (self.paired | self.placements).items():
            for piece in placement:
                first_names.setdefault(piece.tensor, name)
        parts: Counter[str] = Counter()
        for tensor, name in first_names.items():
            parts[part_of(name.rpartition(".")[0])] += tensor.size
        return ParameterCount(**parts)


def _write(
    pieces: Mapping[Piece, Weight], shares: Mapping[Piece, tuple[int, int]], array: Weight
) -> None:
    for piece, weight in pieces.items():
        index, count = shares[piece]
        columns = weight.shape[-1]
        piece.write(array, np.array_split(weight, min(count, columns), axis=-1)[index % columns])
