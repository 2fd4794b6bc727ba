"""The readable model with its leaves replaced."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from impl_torch.embeddings import TiedOutput, count_positions
from impl_torch.fast.kernel import FastKernel
from impl_torch.fast.linear import FastLinear, tune_linear_maps
from impl_torch.fast.packing import Packing, packed
from impl_torch.masks import padding_mask
from impl_torch.model import Transformer
from impl_torch.primitives import peek, without_gradient
from triptych_specs import inputs
from triptych_specs.parts import attentions
from triptych_specs.tuning import is_little_work, share_waves


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        inputs.check_product_dtype(dtype)
        nn.Module.__init__(self)
        config = model.requires_grad_(False).config
        self.config, self.products = config, dtype
        maps = []
        for stack in config.stacks:
            setattr(self, stack, getattr(model, stack))
            share_waves(getattr(self, stack).layers)
            for layer in getattr(self, stack).layers:
                for attention in attentions(layer):
                    attention.kernel = FastKernel(attention.kernel, config)
                del layer.dropout  # it does nothing here, but takes time to find that out
                layer.dropout = _unchanged
                maps += tune_linear_maps(layer, config, dtype)
        if config.has_decoder:
            output: Any = model.output
            weight = output.tokens.weight if isinstance(output, TiedOutput) else output.weight
            maps.append(FastLinear([weight], output.bias, dtype))
            self.output = maps[-1]
        in_16_bits = sum(x.shape.numel() for x in maps if x.route == "fbgemm")
        self.share_in_16_bits = in_16_bits / sum(x.shape.numel() for x in maps)
        self.eval()

    def encode(self, src: Tensor, *, src_padding: Any = None, src_types: Any = None) -> Tensor:
        if is_little_work(self.config, src):
            return without_gradient(
                super().encode(src, src_padding=src_padding, src_types=src_types)
            )
        inputs.check_source(self.config, peek, src, src_padding, src_types)
        padding = padding_mask(src, self.config.src_pad_id, src_padding)
        source, positions = Packing(padding), count_positions(padding, self.config)
        encoder = packed(self.encoder, source, source, causal=False)
        src, positions, src_types = map(source.pack, (src, positions, src_types))
        return without_gradient(source.unpack(encoder(src, source.mask, positions, src_types)))

    def decode(
        self,
        tgt: Tensor,
        memory: Any = None,
        src_mask: Any = None,
        *,
        tgt_padding: Any = None,
        tgt_positions: Any = None,
    ) -> Tensor:
        if isinstance(memory, Tensor):
            memory = memory.as_subclass(Tensor).detach()
        if is_little_work(self.config, tgt):
            given = {"tgt_padding": tgt_padding, "tgt_positions": tgt_positions}
            return without_gradient(super().decode(tgt, memory, src_mask, **given))
        inputs.check_target(self.config, peek, tgt, tgt_padding, tgt_positions)
        inputs.check_memory(self.config, tgt, memory, src_mask)
        padding = padding_mask(tgt, self.config.tgt_pad_id, tgt_padding)
        target, positions = Packing(padding), count_positions(padding, self.config, tgt_positions)
        source = target if src_mask is None else Packing(src_mask)
        decoder = packed(self.decoder, target, source, causal=True)
        tgt, positions = map(target.pack, (tgt, positions))
        states = decoder(tgt, target.mask, positions, source.pack(memory), source.mask)
        return without_gradient(target.unpack(states, self.predict))

    def trace(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("be traced")

    def to_weights(self) -> NoReturn:
        inputs.refuse_when_tuned("give its weights back")

    def state_dict(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("give its weights back")

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> NoReturn:
        inputs.refuse_when_tuned("take other weights")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call. It would not reach the tuned linear maps."""
        sample = getattr(self, self.config.stacks[0]).embedding.tokens.weight.new_empty(0)
        converted = fn(sample)
        if (converted.dtype, converted.device) != (sample.dtype, sample.device):
            inputs.refuse_when_tuned("change its dtype or device")
        return self

    def parameters(self, recurse: bool = True) -> NoReturn:
        inputs.refuse_when_tuned("be differentiated")

    def train(self, mode: bool = True) -> Self:
        return inputs.refuse_when_tuned("be trained") if mode else super().train(False)


def _unchanged(x: Tensor) -> Tensor:
    return x


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference, on the model's device. A tuned one is returned.

    With `dtype="bfloat16"` the linear maps multiply in that, and the result no longer agrees to
    float32's tolerance.
    """
    if isinstance(model, FastTransformer):
        inputs.check_tuned_alike(model.products, dtype)
        return model
    return FastTransformer(copy.deepcopy(model), dtype)
