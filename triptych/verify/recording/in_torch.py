"""Recording PyTorch, whose dispatcher shows every operation to a mode."""

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from triptych.verify.recording.fused import TORCH_STEPS, steps_of
from triptych.verify.recording.operations import kind_of
from triptych.verify.recording.places import Sighting
from triptych.verify.recording.tape import Tape
from triptych.verify.recording.values import Detail
from triptych.verify.user_models.arrays import Arguments, Keywords, from_numpy

# These take an array for its shape or dtype alone.
_TAKE_NO_VALUES = ("new_", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like")


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Without gradients, and without the shortcut that stock layers then take.

    That shortcut zeroes the rows at padding, which the layers' own code does not.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextlib.contextmanager
def recording(tape: Tape) -> Iterator[None]:
    """Fused attention, oneDNN's recurrent layers and compiled code are all opened up."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Recorder(tape))
        yield


class _Recorder(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.made_at: dict[int, Sighting] = {}  # for each node of the backward graph

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would spend seconds importing the compiler

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs, tape = kwargs or {}, self.tape
        if torch.is_inference_mode_enabled():  # where composite operations arrive whole
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        name = func.overloadpacket.__name__
        in_place = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        seen = self._here()
        read = args[1:] if name in ("copy_", "fill_", "zero_") else (args, {**kwargs, "out": None})
        parents = tape.operands([] if name.startswith(_TAKE_NO_VALUES) else _tensors(read), seen)
        result = func(*args, **kwargs)
        name = name.removesuffix("_")
        for number, tensor in enumerate(_tensors(result)):
            if (moved := tape.rerounded(name, parents, tensor)) is not None:
                tensor.copy_(from_numpy(moved, "torch"))
            steps = [] if number or in_place else steps_of(TORCH_STEPS.get(name), tensor, *args)
            tape.record(name, parents, tensor, seen, in_place, _detail(name, args), steps)
        return result

    def _here(self) -> Sighting:
        """In the backward pass, that is the line whose gradient is being taken."""
        node = torch._C._current_autograd_node()
        seen = self.tape.locator.here()
        if node is None:
            self.made_at.setdefault(torch.autograd._get_sequence_nr() - 1, seen)
            return seen
        is_in_their_backward = any(code.co_name == "backward" for code, _ in seen.lines)
        return seen if is_in_their_backward else self.made_at.get(node._sequence_nr(), seen)


def _detail(name: str, args: Arguments) -> Detail | None:
    if name == "convolution":  # whose kernel is (out, in, ...)
        return Detail(sums_last_axis=(False, True))
    if kind_of(name) != "product":
        return None
    left, right = args[1:3] if "add" in name else args[:2]
    strides = left.stride(-1), right.stride(-min(2, right.ndim))
    return Detail(left.shape[-1], (strides[0] == 1, strides[1] == 1))


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
