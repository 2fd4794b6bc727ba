"""A PyTorch model under examination."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from triptych.checking.modules.inventory import Call, Subject, Tensor, Use, holds_sinusoids
from triptych.running.backends import HostArray
from triptych.running.batches import Ids
from triptych_specs.errors import InputError

_KINDS: dict[Any, str] = {
    nn.Embedding: "table",
    (nn.Linear, nn.MultiheadAttention, nn.Conv1d): "out_first",
}


class TorchSubject(Subject):
    def __init__(self, model: nn.Module) -> None:
        model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
        self.was_training = any(module.training for module in model.modules())
        # Tutorials keep their last attention weights, whose graph deepcopy refuses.
        kept = tree_leaves([dict(vars(module)) for module in model.modules()])
        memo = {id(x): x.detach() for x in kept if isinstance(x, torch.Tensor) and not x.is_leaf}
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InputError("the model is on the meta device, where it cannot compute anything")
        try:
            with torch.inference_mode(False):
                self.model = copy.deepcopy(model, memo).eval()
        except Exception as error:  # their attributes can fail to copy in any way
            reason = str(error).partition("\n")[0]
            message = f"the check runs a copy of the model, but copy.deepcopy failed: {reason}"
            raise InputError(message) from error
        self._parameters = dict(self.model.named_parameters())
        self.tensors = {name: self._describe(name) for name in self._parameters}
        for parameter in self._parameters.values():
            parameter.requires_grad_(parameter.is_floating_point())

    def _describe(self, name: str) -> Tensor:
        parameter, owner = self._parameters[name], self.model.get_submodule(name.rpartition(".")[0])
        kind = next((kind for types, kind in _KINDS.items() if isinstance(owner, types)), "")
        fixed = holds_sinusoids(parameter.detach().float().numpy(force=True))
        return Tensor(name, tuple(parameter.shape), kind, fixed)

    def modules(self) -> list[Any]:
        return list(self.model.modules())

    def _call(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        device = next(iter(self._parameters.values())).device
        src_ids, tgt_ids = (
            None if x is None else torch.tensor(x, device=device) for x in (src, tgt)
        )
        return call(self.model, src_ids, tgt_ids)

    def run(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        # Without gradients, stock layers swap their Python code for a fused kernel.
        with torch.inference_mode(False), torch.enable_grad():
            return self._call(call, src, tgt)

    def run_for_inference(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return self._call(call, src, tgt)

    def record(self, call: Call, src: Ids | None, tgt: Ids | None) -> list[Use]:
        names = _held_loosely(self.model)
        names |= {id(tensor): name for name, tensor in self._parameters.items()}
        with _Recorder(names) as recorder:
            self.run(call, src, tgt)
        return recorder.uses

    def load(self, values: Mapping[str, HostArray]) -> None:
        with torch.no_grad():
            for name, value in values.items():
                self._parameters[name].copy_(torch.from_numpy(value))


def _held_loosely(model: nn.Module) -> dict[int, str]:
    """For each parameter in a plain list or dict, where PyTorch does not look, that attribute."""
    return {
        id(parameter): f"{path}.{attribute}".lstrip(".")
        for path, module in model.named_modules()
        for attribute, value in vars(module).items()
        if attribute != "_modules"
        for item in tree_leaves(value)
        for parameter in (item.parameters() if isinstance(item, nn.Module) else [item])
        if isinstance(parameter, nn.Parameter)
    }


class _Recorder(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names
        self.uses: list[Use] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # Asking a parameter for its shape, dtype or device is no use of it.
        if name.startswith("new") or name.endswith("_like"):
            return result
        if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            return result
        leaves = tree_leaves((args[:1] if name in ("to", "type_as") else args, kwargs))
        ids = [
            x
            for x in leaves
            if isinstance(x, torch.Tensor) and x.dtype in (torch.int64, torch.int32)
        ]
        looked_up = ids[0].numpy(force=True) if ids else None
        used = [x for x in leaves if id(x) in self.names]
        if len(used) == 2:  # addmm takes its bias before its matrix
            used.sort(key=lambda x: x.ndim == 1)
        self.uses += [Use(self.names[id(x)], looked_up) for x in used]
        return result
