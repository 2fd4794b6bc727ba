"""The readable model with its leaves replaced."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from impl_torch.embeddings import Ids, TiedOutput
from impl_torch.fast.leaves import swap_leaves
from impl_torch.fast.linear import FastLinear
from impl_torch.fast.packing import PackedMask, Packing
from impl_torch.layers import States
from impl_torch.masks import Mask
from impl_torch.model import Transformer
from impl_torch.primitives import without_gradient
from triptych_specs import inputs
from triptych_specs.layers import describe_layers
from triptych_specs.tuning import PACKS_FROM, worth_packing


class FastTransformer(Transformer):
    """A `Transformer` for inference only. Its outputs at padding mean nothing."""

    def __init__(self, model: Transformer, dtype: str | None = None) -> None:
        """Takes `model` apart a matrix at a time, so that the weights are never held twice."""
        inputs.check_product_dtype(dtype)
        nn.Module.__init__(self)
        config = model.requires_grad_(False).config
        self.config, self.products, self.packs_from = config, dtype, PACKS_FROM
        self.head, maps = model.head, []
        for stack in config.stacks:
            setattr(self, stack, getattr(model, stack))
            maps += swap_leaves(getattr(self, stack).layers, describe_layers(config, stack), dtype)
        if config.predicts_tokens:
            output: Any = model.output
            weight = output.tokens.weight if isinstance(output, TiedOutput) else output.weight
            maps.append(FastLinear([weight], output.bias, dtype))
            self.output = maps[-1]
        in_16_bits = sum(x.shape.numel() for x in maps if x.route == "fbgemm")
        self.share_in_16_bits = in_16_bits / sum(x.shape.numel() for x in maps)
        self.eval()

    def run_encoder(self, src: Ids, padding: Mask, positions: Ids, types: Ids | None) -> States:
        if not worth_packing(self.config, padding, self.packs_from):
            return without_gradient(super().run_encoder(src, padding, positions, types))
        rows = Packing(padding)
        mask = PackedMask(rows, rows, causal=False)
        states = self.encoder(rows.pack(src), mask, rows.pack(positions), rows.pack(types))
        return without_gradient(rows.unpack(states))

    def run_decoder(
        self, tgt: Ids, padding: Mask, positions: Ids, memory: States | None, src_mask: Mask | None
    ) -> Tensor:
        memory = None if memory is None else memory.as_subclass(Tensor).detach()
        if not worth_packing(self.config, padding, self.packs_from):
            return without_gradient(super().run_decoder(tgt, padding, positions, memory, src_mask))
        rows, across = Packing(padding), None
        if memory is not None and src_mask is not None:
            across = PackedMask(rows, Packing(src_mask), causal=False)
            memory = across.keys.pack(memory)
        mask = PackedMask(rows, rows, causal=True)
        states = self.decoder(rows.pack(tgt), mask, rows.pack(positions), memory, across)
        return without_gradient(rows.unpack(states, self.predict))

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


def optimize(model: Transformer, dtype: str | None = None) -> FastTransformer:
    """A faster copy of the model for inference, on the model's device. A tuned one is returned.

    With `dtype="bfloat16"` the linear maps multiply in that, and the result no longer agrees to
    float32's tolerance.
    """
    if isinstance(model, FastTransformer):
        inputs.check_tuned_alike(model.products, dtype)
        return model
    return FastTransformer(copy.deepcopy(model), dtype)
