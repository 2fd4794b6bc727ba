"""The readable model with its leaves replaced."""

import copy
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from impl_flax.embeddings import Ids, TiedOutput, count_positions
from impl_flax.fast.buckets import grow, round_up
from impl_flax.fast.compiled import compile_stack, compiled
from impl_flax.fast.leaves import swap_leaves
from impl_flax.fast.linear import FastLinear, transposed
from impl_flax.fast.packing import PackedMask, Packing
from impl_flax.layers import States
from impl_flax.masks import Mask
from impl_flax.model import Transformer
from impl_flax.primitives import check_x64, peek
from triptych_specs import inputs
from triptych_specs.layers import describe_layers
from triptych_specs.tuning import PACKS_FROM, work, worth_packing

_FEW_LAYERS = 8  # a whole model of more would be slow to compile


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        inputs.check_product_dtype(dtype)
        config = model.config
        self.config, self.products, self.packs_from = config, dtype, PACKS_FROM
        self.head = nnx.data(compiled(model.head))
        model.eval()
        model.set_attributes(rngs=None)  # unused random streams would be arguments to every call
        if config.predicts_tokens:
            output: Any = model.output
            # A tied table is used as it is, and not copied.
            is_tied = isinstance(output, TiedOutput)
            weight = output.tokens.embedding.get_value() if is_tied else transposed(output)
            model.output = compiled(FastLinear(weight, output.bias, dtype))
            self.output = nnx.data(model.output)
        for name in config.stacks:
            stack = getattr(model, name)
            stored = stack.embedding.tokens.embedding.dtype
            check_x64(stored)
            # The only parameter that Flax sees, so that `nnx.grad` is noticed and not left empty.
            self.witness = nnx.Param(jnp.zeros((), stored))
            swap_leaves(stack.layers, describe_layers(config, name), dtype)
            compile_stack(stack)
            setattr(self, name, stack)
        self.whole = nnx.data(compiled(model))

    def __call__(self, src: Ids | None = None, tgt: Ids | None = None, **keywords: Any) -> Array:
        """A small model on a small batch is one compiled call."""
        config, given = self.config, self._on_host(src=src, tgt=tgt, **keywords)
        shapes = [given[side].shape for side in ("src", "tgt") if f"{side}_padding" in given]
        is_shallow = config.num_encoder_layers + config.num_decoder_layers <= _FEW_LAYERS
        if is_shallow and all(work(config, shape) <= self.packs_from for shape in shapes):
            return self._call_whole(**given)
        return super().__call__(**given)

    def run_encoder(self, src: Ids, padding: Mask, positions: Ids, types: Ids | None) -> States:
        self._refuse_tracers(src, padding, types)
        rows = Packing(padding)
        mask = cast(Mask, PackedMask(rows.alignment, rows.alignment, causal=False))
        states = self.encoder(rows.pack(src), mask, rows.pack(positions), rows.pack(types))
        return rows.unpack(states)

    def run_decoder(
        self, tgt: Ids, padding: Mask, positions: Ids, memory: States | None, src_mask: Mask | None
    ) -> Array:
        self._refuse_tracers(tgt, padding, positions, memory, src_mask)
        if not worth_packing(self.config, padding, packs_from=0):  # it always saves compilations
            return super().run_decoder(tgt, padding, positions, memory, src_mask)
        rows, across = Packing(padding), None
        if src_mask is not None:
            source = Packing(src_mask)
            across = cast(Mask, PackedMask(rows.alignment, source.alignment, causal=False))
            memory = source.pack(memory)
        mask = cast(Mask, PackedMask(rows.alignment, rows.alignment, causal=True))
        states = self.decoder(rows.pack(tgt), mask, rows.pack(positions), memory, across)
        return rows.unpack(self.predict(states))

    def trace(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("be traced")

    def to_weights(self) -> NoReturn:
        inputs.refuse_when_tuned("give its weights back")

    def _on_host(self, **arguments: Any) -> dict[str, Any]:
        """In NumPy, and with the padding found, which JAX would compile for each shape."""
        self._refuse_tracers(*arguments.values())
        given = {
            name: np.asarray(x) if isinstance(x, Array) else x
            for name, x in arguments.items()
            if x is not None
        }
        for side, pad_id in (("src", self.config.src_pad_id), ("tgt", self.config.tgt_pad_id)):
            if getattr(given.get(side), "ndim", None) == 2:  # else the checks say what is wrong
                given.setdefault(f"{side}_padding", given[side] == pad_id)
        return given

    def _call_whole(
        self,
        src: Any = None,
        tgt: Any = None,
        *,
        src_padding: Any = None,
        tgt_padding: Any = None,
        src_types: Any = None,
        tgt_positions: Any = None,
    ) -> Array:
        """On the rows as they are, padded to a rounded-up length."""
        config = self.config
        given: dict[str, Any] = {}
        inputs.check_call(config, src, tgt, src_padding, tgt_padding, src_types, tgt_positions)
        if src is not None:
            inputs.check_source(config, peek, src, src_padding, src_types)
            given |= {"src": src, "src_padding": src_padding, "src_types": src_types}
        if tgt is not None:
            inputs.check_target(config, peek, tgt, tgt_padding, tgt_positions)
            if config.rotates_by_length:  # to which the spare tokens must not add
                positions = count_positions(tgt_padding[:, None, None], config, tgt_positions)
                tgt_positions = np.broadcast_to(positions, tgt.shape)
            given |= {"tgt": tgt, "tgt_padding": tgt_padding, "tgt_positions": tgt_positions}
        arrays = {name: np.asarray(x) for name, x in given.items() if x is not None}
        for name, x in arrays.items():
            rounded = min(round_up(x.shape[1], bits=3, step=4), config.max_len)
            arrays[name] = grow(x, (len(x), rounded), name.endswith("padding"))
        result, length = self.whole(**arrays), (src if tgt is None else tgt).shape[1]
        if result.ndim == 2 or result.shape[1] == length:
            return result
        return jax.device_put(np.asarray(result)[:, :length], result.sharding)

    def _refuse_tracers(self, *arguments: object) -> None:
        """Packing reads the padding's values, which `jit` and `grad` do not have."""
        witness = self.witness.get_raw_value()
        check_x64(witness.dtype)
        if any(isinstance(array, jax.core.Tracer) for array in (witness, *arguments)):
            inputs.refuse_when_tuned("be differentiated or compiled again")


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference, on the model's device. A tuned one is returned.

    With `dtype="bfloat16"` the linear maps multiply in that, and the result no longer agrees to
    float32's tolerance.
    """
    if isinstance(model, FastTransformer):
        inputs.check_tuned_alike(model.products, dtype)
        return model
    return FastTransformer(copy.deepcopy(model), dtype)
