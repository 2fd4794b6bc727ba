"""Our weights as a view of a checkpoint's tensors, and an account of the tensors left over."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from triptych.models.checkpoints.family import Family, Table
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.origin import Origin
from triptych.models.checkpoints.tensors import FLOATS, TensorFile
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weight

_UNUSED_KINDS = {  # the first that matches
    "buffer": r"(position_ids|token_type_ids|(attn|attention)\.(masked_)?bias|final_logits_bias"
    r"|\.version|embed_positions\.weight|inv_freq|EncDecAttention\.relative_attention_bias.weight)$",
    "pooler": r"(^|\.)pooler\.",
    "task head": r"^(cls|lm_head)\.|(^|\.)(vision_tower|multi_modal_projector)\.",
    "layer": r"(^|\.)(encoder|decoder|embeddings|h|layers?)\.",
}


@dataclass(frozen=True)
class UnusedTensor:
    name: str
    size: int
    kind: str  # buffer, pooler, tied copy, task head or layer


class StoredWeights(Mapping[str, Weight]):
    """Names and shapes are checked at once; a tensor is read each time that it is looked up."""

    def __init__(
        self, tensors: TensorFile, family: Family, config: TransformerConfig, dtype: str
    ) -> None:
        self._tensors, self._dtype = tensors, dtype
        layers = config.num_encoder_layers + config.num_decoder_layers
        if layers > len(tensors.shapes):  # before the loop over them, which could be endless
            raise InputError(
                f"the config has {layers:,} layers, but only {len(tensors.shapes)} tensors are "
                "stored"
            )
        self._shapes = weight_shapes(config)
        stored = family.unprefixed(tensors.shapes)
        self._locations = {name: as_stored(family.locate(name), stored) for name in self._shapes}
        self._found = {
            name: [stored[alias] for alias in dict.fromkeys(location.names) if alias in stored]
            for name, location in self._locations.items()
        }
        self._check_names_and_shapes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, name: str) -> Weight:
        location, shape = self._locations[name], self._shapes[name]
        if not self._found[name]:
            return np.zeros(shape, self._dtype)
        stored = self._found[name][0]
        weight = location.read(self._tensors, stored, shape, self._dtype)
        if not math.isfinite(weight.max()) or not math.isfinite(weight.min()):
            raise InputError(f"the stored tensor {stored} holds NaN or infinity")
        return weight

    def stored_size(self) -> int:
        return sum(map(math.prod, self._tensors.shapes.values()))

    def unused(self) -> list[UnusedTensor]:
        """Every stored tensor that none of our weights is read from."""
        used = {found[0] for found in self._found.values() if found}
        copies = {copy for found in self._found.values() for copy in found[1:]}
        return [
            UnusedTensor(name, math.prod(shape), "tied copy" if name in copies else kind_of(name))
            for name, shape in sorted(self._tensors.shapes.items())
            if name not in used
        ]

    def origin(self, table: Table) -> Origin:
        """All that `export` needs, beside the weights, to write these tensors again."""
        tensors, unused = self._tensors, self.unused()
        dtypes = {name: x for name, x in tensors.dtypes.items() if x in FLOATS.values()}
        dtypes = {name: dtypes[name] for name in sorted(dtypes.keys() - _of_kind(unused, "buffer"))}
        heads = sorted(_of_kind(unused, "pooler", "task head") & dtypes.keys())
        tokens = self._found[next(iter(self._shapes))][0]
        copies = {
            name: tokens
            for name in heads
            if tensors.shapes[name] == tensors.shapes[tokens] and tensors.equal(name, tokens)
        }
        # Adding an offset rounds away a tensor's last bits.
        rounded = [self._found[name][0] for name, x in self._locations.items() if x.offset]
        carried = [name for name in heads + rounded if name not in copies]
        return Origin(
            dict(table), dtypes, copies, {x: tensors.read(x).astype(dtypes[x]) for x in carried}
        )

    def _check_names_and_shapes(self) -> None:
        missing = [
            location.names[0]
            for name, location in self._locations.items()
            if not self._found[name] and not location.optional
        ]
        if missing:
            raise InputError(f"the config needs tensors that are not stored: {first_few(missing)}")
        for name, found in self._found.items():
            expected = self._locations[name].stored_shape(self._shapes[name])
            # An output bias is stored as one row.
            if found and (shape := self._tensors.shapes[found[0]]) not in (
                expected,
                (1, *expected),
            ):
                raise InputError(f"{found[0]} has shape {shape}, but the config needs {expected}")


def as_stored(location: Location, stored: Container[str]) -> Location:
    """Of a weight's two possible forms, the one that this checkpoint has."""
    other = location.otherwise
    return other if other and other.names[0] in stored else location


def _of_kind(unused: list[UnusedTensor], *kinds: str) -> set[str]:
    return {tensor.name for tensor in unused if tensor.kind in kinds}


def kind_of(name: str) -> str:
    kinds = (kind for kind, pattern in _UNUSED_KINDS.items() if re.search(pattern, name))
    return next(kinds, "task head")
