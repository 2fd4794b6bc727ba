"""The readable model with its leaves replaced."""

import copy
from typing import Any, NoReturn, cast

from numpy import ndarray

from impl_numpy.embeddings import Ids, TiedOutput
from impl_numpy.fast.leaves import swap_leaves
from impl_numpy.fast.linear import FastLinear
from impl_numpy.fast.packing import PackedMask, Packing
from impl_numpy.layers import States
from impl_numpy.masks import Mask
from impl_numpy.model import Transformer
from triptych_specs import inputs
from triptych_specs.errors import InputError
from triptych_specs.layers import describe_layers
from triptych_specs.tuning import PACKS_FROM, worth_packing


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        _check_dtype(dtype)
        self.config = config = model.config
        self.head, self.packs_from = model.head, PACKS_FROM
        for stack in config.stacks:
            setattr(self, stack, getattr(model, stack))
            swap_leaves(getattr(self, stack).layers, describe_layers(config, stack))
        if config.predicts_tokens:
            output: Any = model.output
            weight = output.tokens.weight.T if isinstance(output, TiedOutput) else output.weight
            self.output = FastLinear([weight], output.bias)

    def run_encoder(self, src: Ids, padding: Mask, positions: Ids, types: Ids | None) -> States:
        if not worth_packing(self.config, padding, self.packs_from):
            return super().run_encoder(src, padding, positions, types)
        rows = Packing(padding)
        mask = cast(Mask, PackedMask(rows, rows, causal=False))
        states = self.encoder(rows.pack(src), mask, rows.pack(positions), rows.pack(types))
        return rows.unpack(states)

    def run_decoder(
        self, tgt: Ids, padding: Mask, positions: Ids, memory: States | None, src_mask: Mask | None
    ) -> ndarray:
        if not worth_packing(self.config, padding, self.packs_from):
            return super().run_decoder(tgt, padding, positions, memory, src_mask)
        rows, across = Packing(padding), None
        if memory is not None and src_mask is not None:
            source = Packing(src_mask)
            across = cast(Mask, PackedMask(rows, source, causal=False))
            memory = source.pack(memory)
        mask = cast(Mask, PackedMask(rows, rows, causal=True))
        states = self.decoder(rows.pack(tgt), mask, rows.pack(positions), memory, across)
        return rows.unpack(self.predict(states))

    def trace(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("be traced")

    def to_weights(self) -> NoReturn:
        inputs.refuse_when_tuned("give its weights back")


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference. A tuned one is returned."""
    _check_dtype(dtype)
    return model if isinstance(model, FastTransformer) else FastTransformer(copy.deepcopy(model))


def _check_dtype(dtype: str | None) -> None:
    if dtype is not None:  # BLAS has no bfloat16
        raise InputError(f"NumPy multiplies in the weights' dtype only, not in {dtype}")
