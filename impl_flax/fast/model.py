"""The readable model with its leaves replaced."""

import copy
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from impl_flax.buckets import grow, round_up
from impl_flax.compiled import compiled
from impl_flax.embeddings import TiedOutput, count_positions
from impl_flax.fast.kernel import FastKernel
from impl_flax.fast.linear import FastLinear, transposed, tune_linear_maps
from impl_flax.fast.packing import Packing, packed
from impl_flax.model import Transformer
from impl_flax.primitives import check_x64, peek
from triptych_specs import inputs
from triptych_specs.config import TransformerConfig
from triptych_specs.parts import attentions
from triptych_specs.tuning import is_little_work

_FEW_LAYERS = 8  # a whole model of more would be slow to compile


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        inputs.check_product_dtype(dtype)
        config = model.config
        self.config, self.products = config, dtype
        model.eval()
        model.set_attributes(rngs=None)  # unused random streams would be arguments to every call
        if config.has_decoder:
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
            for layer in stack.layers:
                for attention in attentions(layer):
                    attention.kernel = FastKernel(attention.kernel, config)
                tune_linear_maps(layer, dtype)
            stack.layers = nnx.data([compiled(layer) for layer in stack.layers])
            stack.embedding = nnx.data(compiled(stack.embedding))
            stack.norm = nnx.data(compiled(stack.norm))
            setattr(self, name, stack)
        self.whole = nnx.data(compiled(model))

    def __call__(
        self,
        src: Any = None,
        tgt: Any = None,
        *,
        src_padding: Any = None,
        tgt_padding: Any = None,
        src_types: Any = None,
        tgt_positions: Any = None,
    ) -> Array:
        """Ids are worked on in NumPy, because JAX would compile that for each new shape."""
        config, others = self.config, (src_padding, tgt_padding, src_types, tgt_positions)
        self._check_call(src, tgt, *others)
        inputs.check_call(config, src, tgt, *others)
        given: dict[str, Any] = {}
        if src is not None:
            inputs.check_source(config, peek, src, src_padding, src_types)
            src_padding = _find_padding(src, config.src_pad_id, src_padding)
            given |= {"src": src, "src_padding": src_padding, "src_types": src_types}
        if tgt is not None:
            inputs.check_target(config, peek, tgt, tgt_padding, tgt_positions)
            tgt_padding = _find_padding(tgt, config.tgt_pad_id, tgt_padding)
            given |= {"tgt": tgt, "tgt_padding": tgt_padding, "tgt_positions": tgt_positions}
        is_shallow = config.num_encoder_layers + config.num_decoder_layers <= _FEW_LAYERS
        if is_shallow and all(is_little_work(config, ids) for ids in (src, tgt) if ids is not None):
            return self._call_whole(given, length=(src if tgt is None else tgt).shape[1])
        return super().__call__(**given)

    def encode(self, src: Array, *, src_padding: Any = None, src_types: Any = None) -> Array:
        self._check_call(src, src_padding, src_types)
        inputs.check_source(self.config, peek, src, src_padding, src_types)
        padding = _find_padding(src, self.config.src_pad_id, src_padding)[:, None, None]
        source, positions = Packing(padding), _count_positions(padding, self.config, None)
        encoder = packed(self.encoder, source, source, causal=False)
        src, positions, src_types = map(source.pack, (src, positions, src_types))
        return source.unpack(encoder(src, source.mask, positions, src_types))

    def decode(
        self,
        tgt: Array,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
    ) -> Array:
        self._check_call(tgt, memory, src_mask, tgt_padding, tgt_positions)
        inputs.check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        inputs.check_memory(self.config, tgt, memory, src_mask)
        padding = _find_padding(tgt, self.config.tgt_pad_id, tgt_padding)[:, None, None]
        target, positions = Packing(padding), _count_positions(padding, self.config, tgt_positions)
        source = target if src_mask is None else Packing(src_mask)
        decoder = packed(self.decoder, target, source, causal=True)
        tgt, positions = map(target.pack, (tgt, positions))
        states = decoder(tgt, target.mask, positions, source.pack(memory), source.mask)
        return target.unpack(self.predict(states))

    def trace(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("be traced")

    def to_weights(self) -> NoReturn:
        inputs.refuse_when_tuned("give its weights back")

    def _call_whole(self, given: dict[str, Any], length: int) -> Array:
        """One compiled call on the rows as they are, padded to a rounded-up length."""
        arrays = {name: np.asarray(x) for name, x in given.items() if x is not None}
        for name, x in arrays.items():
            rounded = min(round_up(x.shape[1], bits=3, step=4), self.config.max_len)
            arrays[name] = grow(x, (len(x), rounded), name.endswith("padding"))
        result = self.whole(**arrays)
        if result.shape[1] == length:
            return result
        return jax.device_put(np.asarray(result)[:, :length], result.sharding)

    def _check_call(self, *arguments: Any) -> None:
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


def _find_padding(ids: Any, pad_id: int | None, padding: Any) -> Any:
    return np.asarray(ids) == pad_id if padding is None else np.asarray(padding)


def _count_positions(padding: Any, config: TransformerConfig, given: Any) -> Any:
    if given is None and not config.positions_skip_padding:
        return np.arange(padding.shape[-1])[None]
    given = None if given is None else np.asarray(given)
    return count_positions(padding, config, given)
