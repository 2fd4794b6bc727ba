"""The readable model with its leaves replaced."""

import copy
from typing import Any, NoReturn

from numpy import ndarray

from impl_numpy.embeddings import TiedOutput, count_positions
from impl_numpy.fast.kernel import FastKernel
from impl_numpy.fast.linear import FastLinear, tune_linear_maps
from impl_numpy.fast.packing import Packing, packed
from impl_numpy.masks import padding_mask
from impl_numpy.model import Transformer
from impl_numpy.primitives import peek
from triptych_specs import inputs
from triptych_specs.errors import InputError
from triptych_specs.parts import attentions
from triptych_specs.tuning import is_little_work, share_waves


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        _check_dtype(dtype)
        self.config = config = model.config
        for stack in config.stacks:
            setattr(self, stack, getattr(model, stack))
            share_waves(getattr(self, stack).layers)
            for layer in getattr(self, stack).layers:
                for attention in attentions(layer):
                    attention.kernel = FastKernel(attention.kernel, config)
                tune_linear_maps(layer, config)
        if config.has_decoder:
            output: Any = model.output
            weight = output.tokens.weight.T if isinstance(output, TiedOutput) else output.weight
            self.output = FastLinear([weight], output.bias)

    def encode(self, src: ndarray, *, src_padding: Any = None, src_types: Any = None) -> ndarray:
        if is_little_work(self.config, src):
            return super().encode(src, src_padding=src_padding, src_types=src_types)
        inputs.check_source(self.config, peek, src, src_padding, src_types)
        padding = padding_mask(src, self.config.src_pad_id, src_padding)
        source, positions = Packing(padding), count_positions(padding, self.config)
        encoder = packed(self.encoder, source, source, causal=False)
        src, positions, src_types = map(source.pack, (src, positions, src_types))
        return source.unpack(encoder(src, source.mask, positions, src_types))

    def decode(
        self,
        tgt: ndarray,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
    ) -> ndarray:
        if is_little_work(self.config, tgt):
            given = {"tgt_padding": tgt_padding, "tgt_positions": tgt_positions}
            return super().decode(tgt, memory, src_mask, **given)
        inputs.check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        inputs.check_memory(self.config, tgt, memory, src_mask)
        padding = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        target, positions = Packing(padding), count_positions(padding, self.config, tgt_positions)
        source = target if src_mask is None else Packing(src_mask)
        decoder = packed(self.decoder, target, source, causal=True)
        tgt, positions = map(target.pack, (tgt, positions))
        states = decoder(tgt, target.mask, positions, source.pack(memory), source.mask)
        return target.unpack(self.predict(states))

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
