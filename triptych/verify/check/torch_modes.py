"""Switching off one fault of a PyTorch port from outside, so that the others can be seen."""

from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

HALVES = (torch.bfloat16, torch.float16)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, torch.dropout)
_DROPOUT_ARGUMENT = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if getattr(func, "__name__", "") == "softmax":
            return result.nan_to_num()
        return result


class WithoutHalves(TorchFunctionMode):
    """Turns every cast to half precision into one to float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

        func = torch.Tensor.float if func in (torch.Tensor.bfloat16, torch.Tensor.half) else func
        return func(*map(widened, args), **{k: widened(x) for k, x in (kwargs or {}).items()})
