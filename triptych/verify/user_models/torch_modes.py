"""Watching PyTorch code from outside, or switching off one fault so that others can be seen."""

from collections.abc import Callable

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from triptych.verify.user_models.arrays import Arguments, Array, Keywords

Function = Callable[..., Array]

HALVES = (torch.bfloat16, torch.float16)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, torch.dropout)
_DROPOUT_ARGUMENT = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}


class ParameterLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: dict[int, torch.nn.Parameter] = {}  # by id

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Array:
        operands = tree_leaves((args, kwargs))
        self.used |= {id(x): x for x in operands if isinstance(x, torch.nn.Parameter)}
        return func(*args, **(kwargs or {}))


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Array:
        args, kwargs = list(args), dict(kwargs or {})
        if func in _DROPOUTS:
            return args[0]
        if func in _DROPOUT_ARGUMENT:
            if len(args) > _DROPOUT_ARGUMENT[func]:
                args[_DROPOUT_ARGUMENT[func]] = 0.0
            else:
                kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)


class WithoutNaN(WithoutDropout):
    """Gives zeros to a query that sees no key."""

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Array:
        result = super().__torch_function__(func, types, args, kwargs)
        if getattr(func, "__name__", "") == "softmax":
            return result.nan_to_num()
        return result


class WithoutHalves(TorchFunctionMode):
    """Turns every cast to half precision into one to float32."""

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Array:
        def widened(value: Array) -> Array:
            return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

        func = torch.Tensor.float if func in (torch.Tensor.bfloat16, torch.Tensor.half) else func
        return func(*map(widened, args), **{k: widened(x) for k, x in (kwargs or {}).items()})
