"""A PyTorch model under examination."""

import contextlib
import copy
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Ids
from triptych.verify.check.modules.flow import Flow, Operation, Origin, Tensor
from triptych.verify.check.modules.models import Call, Model, holds_sinusoids
from triptych.verify.check.torch_modes import HALVES, WithoutDropout, WithoutHalves
from triptych.verify.user_models.arrays import to_numpy
from triptych.verify.user_models.contents import contents, is_library_file
from triptych.verify.user_models.subjects import TorchModule
from triptych_specs.errors import InputError, first_few

_OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("embedding", "index", "index_select", "gather"), "lookup"),
    **dict.fromkeys(("mm", "bmm", "mv", "_grouped_mm"), "product"),
    **dict.fromkeys(("rsqrt", "sqrt", "std", "linalg_vector_norm"), "root"),
    "mul": "multiply",
    "div": "divide",
}


class TorchModel(Model):
    def __init__(self, module: nn.Module) -> None:
        if any(parameter.is_meta for parameter in module.parameters()):
            raise InputError("your model is on the meta device, where it cannot compute anything")
        original = TorchModule(getattr(module, "_orig_mod", module), "torch")  # under torch.compile
        self._original, self._training = original, False
        self.was_training = any(module.training for module in original.model.modules())
        self._subject, self._copies = _copied(original)
        self.module = self._subject.model.eval()
        halves = [p.dtype for p in self.module.parameters() if p.dtype in HALVES]
        self.half_precision = str(halves[0]).removeprefix("torch.") if halves else None
        if halves:
            self.module.float()

    def own(self, call: Call) -> Call:
        if not isinstance(call, types.FunctionType):
            return call
        twin = _twin(call)
        _rebind(twin, self._copies)
        return twin

    def set_training(self, training: bool) -> bool:
        self._training = training
        self.module.train(training)
        return True

    def run(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        device = next(self.module.parameters()).device
        src_ids, tgt_ids = (
            None if x is None else torch.tensor(x, device=device) for x in (src, tgt)
        )
        calm = WithoutDropout() if self._training else contextlib.nullcontext()
        wide = WithoutHalves() if self.half_precision else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), calm, wide, _fast_path(self.fused):
            return call(self.module, src_ids, tgt_ids)

    def trace(self, call: Call, src: Ids | None, tgt: Ids | None) -> Flow:
        tracer = _Tracer(self.parameters())

        def traced(module: nn.Module, *sides: Any) -> Any:
            for side, ids in zip(("encoder", "decoder"), sides, strict=True):
                if ids is not None:
                    tracer.set(ids, Origin(sides=frozenset([side])))  # type: ignore[list-item]
            with sdpa_kernel(SDPBackend.MATH), tracer:
                return call(module, *sides)

        tracer.flow.output = tracer.get(self.run(traced, src, tgt))
        self._refuse_strangers(tracer.strangers)
        return tracer.flow

    def parameters(self) -> Mapping[str, Any]:
        return self._learned

    def rewrite(self, path: str, write: Callable[[HostArray], None]) -> None:
        parameter = self._learned[path].detach()
        array = to_numpy(parameter.float())  # the parameter's own memory, as a rule
        write(array)
        if array.ctypes.data != parameter.data_ptr():
            parameter.copy_(torch.from_numpy(array))

    @cached_property
    def _learned(self) -> dict[str, nn.Parameter]:
        return {
            path: parameter
            for path, parameter in self.module.named_parameters()
            if not nn.parameter.is_lazy(parameter) and not holds_sinusoids(to_numpy(parameter))
        }

    def _refuse_strangers(self, strangers: list[nn.Parameter]) -> None:
        known = {id(parameter) for parameter in self.module.parameters()}
        strangers = [parameter for parameter in strangers if id(parameter) not in known]
        if not strangers:
            return
        loose, original = (
            [w.path for w in subject.weights().values() if any(w.array is x for x in strangers)]
            for subject in (self._subject, self._original)
        )
        if loose:
            raise InputError(
                f"your model keeps layers in a plain Python container ({first_few(loose, 1)}), so "
                "they are never trained, saved or moved: use nn.ModuleList, nn.ModuleDict or "
                "nn.ParameterList"
            )
        if original:
            raise InputError(
                f"the check runs a copy, but the call reached {original[0]} of the original: have "
                "`call` run its first argument, and have the model reach its layers through self"
            )
        raise InputError(
            f"your model uses a parameter of shape {tuple(strangers[0].shape)} that it does not "
            "hold, which is never trained: create every layer in __init__, not in forward"
        )


@contextlib.contextmanager
def _fast_path(allowed: bool) -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(before and allowed)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _copied(original: TorchModule) -> tuple[TorchModule, dict[int, Any]]:
    """deepcopy shares functions, so a lambda over `self` would go on running the original."""
    held = [item.value for item in contents(original.model)]
    twins = {
        id(value): _twin(value)
        for value in held
        if isinstance(value, types.FunctionType) and not is_library_file(value.__code__.co_filename)
    }
    copies: dict[int, Any] = dict(twins)
    subject = original.copy_with(copies)
    for twin in twins.values():
        _rebind(twin, copies)
    return subject, copies


def _twin(function: types.FunctionType) -> types.FunctionType:
    """The same function, with cells of its own."""
    empty = types.CellType()
    cells = [
        cell if cell == empty else types.CellType(cell.cell_contents)
        for cell in function.__closure__ or ()
    ]
    twin = types.FunctionType(function.__code__, function.__globals__, None, None, tuple(cells))
    twin.__defaults__, twin.__kwdefaults__ = (
        function.__defaults__,
        copy.copy(function.__kwdefaults__),
    )
    vars(twin).update(vars(function))
    return twin


def _rebind(twin: types.FunctionType, copies: Mapping[int, Any]) -> None:
    for cell in twin.__closure__ or ():
        if cell != types.CellType():
            cell.cell_contents = copies.get(id(cell.cell_contents), cell.cell_contents)
    twin.__defaults__ = tuple(copies.get(id(x), x) for x in twin.__defaults__ or ())


class _Tracer(TorchDispatchMode):
    """Origins are kept by storage, so that views and writes in place need no rules."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        self.flow = Flow()
        self.strangers: list[nn.Parameter] = []
        self._origins: dict[
            int, tuple[Origin, torch.Tensor]
        ] = {}  # held, lest an address be reused
        for path, parameter in parameters.items():
            self.set(parameter, Origin((Tensor(path, tuple(parameter.shape)),)))

    def get(self, value: Any) -> Origin:
        if not isinstance(value, torch.Tensor):
            return Origin()
        if found := self._origins.get(value.untyped_storage()._cdata):
            return found[0]
        return Origin()

    def set(self, value: torch.Tensor, origin: Origin) -> None:
        self._origins[value.untyped_storage()._cdata] = origin, value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # which lets composite operations through whole
            with self:
                parts = func.decompose(*args, **(kwargs or {}))
            if parts is not NotImplemented:
                return parts
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__.rstrip("_")
        operands = tree_leaves((args, kwargs))
        self.strangers += [
            x for x in operands if isinstance(x, nn.Parameter) and not self.get(x).tensors
        ]
        # Asking a tensor for its shape, dtype or device is no use of its values.
        if not (func.is_view or name.startswith("new_") or name.endswith("_like")):
            origin = self._origin(name, args, operands)
            for value in tree_leaves(result):
                if isinstance(value, torch.Tensor):
                    self.set(value, origin)
        return result

    def _origin(self, name: str, args: Any, operands: list[Any]) -> Origin:
        step, get = self.flow.step, self.get
        if name in ("addmm", "baddbmm", "addmv"):
            return step("other", [self._product(*args[1:3]), get(args[0])])
        if name == "convolution":
            return step("other", [step("product", [*map(get, args[:2])], True), get(args[2])])
        if name.endswith(("layer_norm", "rms_norm")):  # of (values, shape, gain, bias, ...)
            scaled = step("multiply", [step("root", [get(args[0])]), get(args[2])])
            return step("other", [scaled, *map(get, args[3:4])])
        if (operation := _OPERATIONS.get(name, "other")) == "product":
            return self._product(*args[:2])
        return step(operation, [get(operand) for operand in operands])

    def _product(self, left: torch.Tensor, right: torch.Tensor) -> Origin:
        summed = left.stride(-1) if self.get(left).tensors else right.stride(-min(2, right.ndim))
        return self.flow.step(
            "product", [self.get(left), self.get(right)], summed == 1, left.shape[-1]
        )
