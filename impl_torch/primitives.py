"""What PyTorch's own layers need, where their defaults do not suit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from triptych_specs.config import TransformerConfig
from triptych_specs.inputs import refuse_when_tuned

Part = Callable[..., nn.Module]  # makes a module from a config


class LayerNorm(nn.LayerNorm):
    def __init__(self, config: TransformerConfig, width: int | None = None) -> None:
        super().__init__(width or config.d_model, config.layer_norm_eps, bias=config.norm_bias)


def unchanged(x: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """Stands in for a part that a model lacks. `nn.Identity` takes longer to call."""
    return x


def peek(ids: Shaped[Tensor, "..."]) -> Shaped[np.ndarray, "..."] | None:
    """The values for the input checks, unless they are not known yet."""
    if torch.compiler.is_compiling() or getattr(ids, "is_meta", False):
        return None
    return np.array(ids.tolist())  # .numpy() fails under torch.func.grad


@contextmanager
def unallocated() -> Iterator[None]:
    """Modules built in here get parameters that have shapes and no values."""
    with torch.device("meta"), _SkipInitializers():
        yield


def initialize(model: nn.Module) -> None:
    """Glorot matrices, zero biases, and tables that have unit variance once scaled."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            # PyTorch's default of 1, times sqrt(d_model), would drown the positions.
            nn.init.normal_(module.weight, std=module.embedding_dim**-0.5)
        elif isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def without_gradient(result: Tensor) -> Tensor:
    """A tuned model's result. Where a gradient may be expected, `backward` says what to do."""
    return result.as_subclass(_Untracked) if torch.is_grad_enabled() else result


class _Untracked(Tensor):
    """It is shown, copied and saved as the ordinary tensor that it is in all else."""

    def backward(self, *arguments: Any, **keywords: Any) -> None:
        if not self.requires_grad:
            refuse_when_tuned("be differentiated")
        super().backward(*arguments, **keywords)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __format__(self, specification: str) -> str:
        return format(self.as_subclass(Tensor), specification)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class _SkipInitializers(torch.overrides.TorchFunctionMode):
    """On the meta device they do nothing, except import the compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
