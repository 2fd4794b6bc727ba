"""Somebody's PyTorch module."""

import contextlib
import copy
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import torch
from torch import nn

from triptych.models.running.backends import HostArray
from triptych.verify.user_models.arrays import Array, to_numpy
from triptych.verify.user_models.contents import is_library_file
from triptych.verify.user_models.modules import Module
from triptych.verify.user_models.subjects import Call
from triptych.verify.user_models.torch_modes import (
    HALVES,
    ParameterLog,
    WithoutDropout,
    WithoutHalves,
)
from triptych_specs.errors import InputError, first_few


class TorchModule(Module):
    kind = "torch"

    def __init__(self, model: nn.Module) -> None:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InputError("the model is on the meta device, where it cannot compute anything")
        super().__init__(getattr(model, "_orig_mod", model), "torch")  # what torch.compile wrapped
        self._original = self
        self._copies: dict[int, object] = {}  # by the id of what each is a copy of
        self._is_training = False

    def array(self, array: Array) -> Array:
        tensor, first = super().array(array), next(self.model.parameters(), None)
        return tensor if first is None else tensor.to(first.device)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        calm = WithoutDropout() if self._is_training else contextlib.nullcontext()
        wide = WithoutHalves() if self.half_precision else contextlib.nullcontext()
        with calm, wide:
            yield

    def copy(self) -> Self:
        held = [item.value for item in self.contents()]
        # deepcopy shares functions, so a lambda over `self` would go on running the original.
        functions = {
            id(x): _with_own_cells(x)
            for x in held
            if isinstance(x, types.FunctionType) and not is_library_file(x.__code__.co_filename)
        }
        # Tutorials keep their last attention weights, whose graph deepcopy refuses.
        results = {id(x): x.detach() for x in held if isinstance(x, torch.Tensor) and not x.is_leaf}
        copies: dict[int, object] = {**functions, **results}
        try:
            with torch.inference_mode(False):
                twin = type(self)(copy.deepcopy(self.model, copies))
        except Exception as error:  # their attributes can fail to copy in any way
            reason = str(error).partition("\n")[0]
            raise InputError(f"a copy must run, but copy.deepcopy failed: {reason}") from error
        for function in functions.values():
            _redirect(function, copies)
        twin._original, twin._copies = self, copies
        return twin

    def private_copy(self) -> Self:
        twin = self.copy()
        twin.model.eval()
        if halves := [x.dtype for x in twin.model.parameters() if x.dtype in HALVES]:
            twin.half_precision = str(halves[0]).removeprefix("torch.")
            twin.model.float()
        return twin

    def run_rewritten(self, call: Call, *inputs: HostArray | None) -> Array:
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return self.run(call, *inputs)

    def rewrite(self, path: str, write: Callable[[HostArray], None]) -> None:
        parameter = self.parameters[path].detach()
        array = to_numpy(parameter.float())  # the parameter's own memory, as a rule
        write(array)
        if array.ctypes.data != parameter.data_ptr():
            parameter.copy_(torch.from_numpy(array))

    def redirected(self, call: Call) -> Call:
        if isinstance(call, types.FunctionType):
            call = _with_own_cells(call)
            _redirect(call, self._copies)
        return call

    def require_own_parameters(self, call: Call, *inputs: HostArray | None) -> None:
        with ParameterLog() as log:
            self.run_rewritten(call, *inputs)
        strangers = {key: x for key, x in log.used.items() if not self._is_learned(x)}
        if not strangers:
            return
        loose, original = (
            [path for path, weight in subject.weights().items() if id(weight.array) in strangers]
            for subject in (self, self._original)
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
            f"your model uses a parameter of shape {tuple(strangers.popitem()[1].shape)} that it "
            "does not hold, which is never trained: create every layer in __init__, not in forward"
        )

    def set_training(self, training: bool) -> bool:
        self._is_training = training
        self.model.train(training)
        return True

    def _is_learned(self, array: Array) -> bool:
        return any(array is parameter for parameter in self.model.parameters())


def _with_own_cells(function: types.FunctionType) -> types.FunctionType:
    empty = types.CellType()
    cells = [
        cell if cell == empty else types.CellType(cell.cell_contents)
        for cell in function.__closure__ or ()
    ]
    twin = types.FunctionType(function.__code__, function.__globals__, None, None, tuple(cells))
    twin.__defaults__ = function.__defaults__
    twin.__kwdefaults__ = copy.copy(function.__kwdefaults__)
    vars(twin).update(vars(function))
    return twin


def _redirect(function: types.FunctionType, copies: Mapping[int, object]) -> None:
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            cell.cell_contents = copies.get(id(cell.cell_contents), cell.cell_contents)
    function.__defaults__ = tuple(copies.get(id(x), x) for x in function.__defaults__ or ())
