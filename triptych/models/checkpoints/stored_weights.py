"""Our weights as a view of a checkpoint's tensors, and an account of the tensors left over."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from triptych.models.checkpoints.family import Family
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.origin import Origin
from triptych.models.checkpoints.tensors import FLOATS, TensorFile
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import Weight


@dataclass(frozen=True)
class UnusedTensor:
    name: str
    size: int
    kind: str  # "tied copy", "empty", or what `Family.kind_of` says


class StoredWeights(Mapping[str, Weight]):
    """Names and shapes are checked at once; a tensor is read each time that it is looked up."""

    def __init__(
        self, tensors: TensorFile, family: Family, config: TransformerConfig, dtype: str
    ) -> None:
        self._tensors, self._family, self._dtype = tensors, family, dtype
        layers = config.num_encoder_layers + config.num_decoder_layers
        if layers > len(tensors.shapes):  # before the loop over them, which could be endless
            raise InputError(
                f"the config has {layers:,} layers, but only {len(tensors.shapes)} tensors are "
                "stored"
            )
        self._shapes = weight_shapes(config)
        stored = family.unprefixed(tensors.shapes)
        self._locations = locations(family, config, stored)
        self._found = {
            name: [stored[alias] for alias in location.names if alias in stored]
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

    def unused(self) -> list[UnusedTensor]:
        """Every stored tensor that none of our weights is read from."""
        used = {found[0] for found in self._found.values() if found}
        copies = {copy for found in self._found.values() for copy in found[1:]}
        sizes = {name: math.prod(shape) for name, shape in sorted(self._tensors.shapes.items())}
        kinds = {name: "empty" for name in sizes if not sizes[name]}
        kinds |= dict.fromkeys(copies, "tied copy")
        return [
            UnusedTensor(name, size, kinds.get(name) or self._family.kind_of(name))
            for name, size in sizes.items()
            if name not in used
        ]

    def origin(self, table: Table) -> Origin:
        """All that `export` needs, beside the weights, to write these tensors again."""
        tensors, unused = self._tensors, self.unused()
        dtypes = {name: x for name, x in tensors.dtypes.items() if x in FLOATS.values()}
        kinds = {tensor.name: tensor.kind for tensor in unused}
        dtypes = {name: dtypes[name] for name in sorted(dtypes) if kinds.get(name) != "buffer"}
        heads = [name for name in dtypes if kinds.get(name) not in (None, "tied copy", "layer")]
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
            if found and (shape := self._tensors.shapes[found[0]]) != expected:
                raise InputError(f"{found[0]} has shape {shape}, but the config needs {expected}")


def locations(
    family: Family, config: TransformerConfig, stored: Container[str]
) -> dict[str, Location]:
    """Of each weight's possible forms, the one that a checkpoint with these tensors has."""
    shapes = weight_shapes(config)
    usual = {name: family.locate(name, config, shapes) for name in shapes}
    return {
        name: x.otherwise if x.otherwise and x.otherwise.names[0] in stored else x
        for name, x in usual.items()
    }
