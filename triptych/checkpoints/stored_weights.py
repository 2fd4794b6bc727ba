"""Our weights as a view of a checkpoint's tensors, and an account of the tensors left over."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from triptych.checkpoints.family import Family
from triptych.checkpoints.tensors import TensorFile
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few
from triptych_specs.shapes import Shape, weight_shapes
from triptych_specs.weights import Weight

_UNUSED_KINDS = {
    "buffer": r"(position_ids|token_type_ids|attn\.(masked_)?bias|final_logits_bias|\.version"
    r"|embed_positions\.weight)$",
    "pooler": r"(^|\.)pooler\.",
    "layer": r"(^|\.)(encoder|decoder|embeddings|h)\.",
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
        self._locations = {name: family.locate(name) for name in self._shapes}
        stored = {name.removeprefix(family.prefix): name for name in tensors.shapes}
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
        first, *copies = self._found[name]
        tensor = self._tensors.read(first)
        for copy in copies if location.tied else []:
            if not np.array_equal(tensor, self._tensors.read(copy)):
                raise InputError(f"config.json ties {first} to {copy}, but their values differ")
        if location.third is not None:
            tensor = np.split(tensor, 3, axis=-1)[location.third]
        tensor = (tensor.T if location.transposed else tensor).astype(self._dtype, copy=False)
        if not math.isfinite(tensor.max()) or not math.isfinite(tensor.min()):
            raise InputError(f"the stored tensor {first} holds NaN or infinity")
        return tensor.reshape(shape)

    def stored_size(self) -> int:
        return sum(map(math.prod, self._tensors.shapes.values()))

    def unused(self) -> list[UnusedTensor]:
        """Every stored tensor that none of our weights is read from."""
        used = {found[0] for found in self._found.values() if found}
        copies = {copy for found in self._found.values() for copy in found[1:]}
        return [
            UnusedTensor(name, math.prod(shape), "tied copy" if name in copies else _kind(name))
            for name, shape in sorted(self._tensors.shapes.items())
            if name not in used
        ]

    def _check_names_and_shapes(self) -> None:
        missing = [
            location.names[0]
            for name, location in self._locations.items()
            if not self._found[name] and not location.optional
        ]
        if missing:
            raise InputError(f"the config needs tensors that are not stored: {first_few(missing)}")
        for name, found in self._found.items():
            expected = self._stored_shape(name)
            # An output bias is stored as one row.
            if found and (shape := self._tensors.shapes[found[0]]) not in (
                expected,
                (1, *expected),
            ):
                raise InputError(f"{found[0]} has shape {shape}, but the config needs {expected}")

    def _stored_shape(self, name: str) -> Shape:
        location, shape = self._locations[name], self._shapes[name]
        if location.third is not None:
            shape = (*shape[:-1], 3 * shape[-1])
        return shape[::-1] if location.transposed else shape


def _kind(name: str) -> str:
    if name.startswith("cls."):  # BERT's heads have a "decoder" of their own
        return "task head"
    kinds = (kind for kind, pattern in _UNUSED_KINDS.items() if re.search(pattern, name))
    return next(kinds, "task head")
