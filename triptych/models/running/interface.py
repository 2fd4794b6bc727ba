"""What the tools ask of an implementation. Arrays are the framework's own unless marked NumPy's."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float, Integer

from triptych_specs.config import TransformerConfig
from triptych_specs.counts import ParameterCount
from triptych_specs.weights import Weight, Weights

Array = Any  # of the implementation's framework


class Model(Protocol):
    """An implementation's `Transformer`, as written or tuned."""

    config: TransformerConfig

    def __call__(
        self,
        src: Array = None,
        tgt: Array = None,
        *,
        src_padding: Array = None,
        tgt_padding: Array = None,
        src_types: Array = None,
        tgt_positions: Array = None,
    ) -> Array: ...

    def trace(
        self, src: Array = None, tgt: Array = None, **keywords: Array
    ) -> dict[str, Array]: ...

    def to_weights(self) -> Weights: ...


class TunedModel(Model, Protocol):
    packs_from: int  # the work from which it takes the padding out


class ModelClass(Protocol):
    def from_weights(self, config: TransformerConfig, weights: Mapping[str, Weight]) -> Model: ...


class Implementation(Protocol):
    """One of the three packages."""

    @property
    def Transformer(self) -> ModelClass: ...

    def count_parameters(self, config: TransformerConfig) -> ParameterCount: ...

    def create_padding_mask(self, seq: Array, pad_token_id: int | None = 0) -> Array: ...

    def create_future_mask(self, size: int) -> Array: ...

    def create_masks(
        self, src: Array, tgt: Array, src_pad_id: int | None = 0, tgt_pad_id: int | None = 0
    ) -> tuple[Array, Array]: ...

    def optimize(self, model: Any, dtype: str | None = None) -> TunedModel: ...


class Cache(Protocol):
    """An implementation's cache."""

    def step(
        self,
        tokens: Integer[np.ndarray, "batch new"],
        positions: Integer[np.ndarray, "batch new"],
        mask: Bool[np.ndarray, "batch 1 new all"],
        last: int,
    ) -> Float[np.ndarray, "batch last vocab"]: ...

    def keep(self, rows: Integer[np.ndarray, " kept"]) -> None: ...
