"""What a part says about itself: its weights, traced steps, arithmetic, state and activations.

Weight shapes, counts, FLOPs, memory, traces, the diagram, the cache and the tuned path are all read
from this. None of them knows a part by name.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from triptych_specs.config import Stack, TransformerConfig

Shape = tuple[int, ...]
Bytes = Counter[str]  # by part of the model
INT64 = 8


class Width(NamedTuple):
    """A size, and the symbol that stands for it in formulas."""

    symbol: str
    size: int


@dataclass(frozen=True)
class Stored:
    """One array among the weights. A buffer is stored, but is no parameter."""

    name: str
    widths: tuple[Width, ...]
    kind: Literal["weights", "biases", "norms", "buffers"]  # its column in a count
    label: str  # of its row in a count
    copies: Width | None = None  # each under the name with its number in place of {}
    mean: float = 0  # of its random values. Training starts a vector at this, unless it has a std.
    std: float | None = None

    @property
    def shape(self) -> Shape:
        return tuple(width.size for width in self.widths)


@dataclass(frozen=True)
class LinearMap:
    name: str
    d_in: Width
    d_out: Width
    bias: bool
    reads: str | None = None  # a module's maps that read one input may be joined into one product
    label: str | None = None  # of its row in a count, if not its name
    copies: Width | None = None

    def stored(self) -> Iterator[Stored]:
        label = self.label or self.name.replace("_", " ")
        yield Stored(f"{self.name}.weight", (self.d_in, self.d_out), "weights", label, self.copies)
        if self.bias:
            yield Stored(f"{self.name}.bias", (self.d_out,), "biases", label, self.copies)


@dataclass(frozen=True)
class Norm:
    name: str
    width: Width
    kind: Literal["layer", "rms"]
    bias: bool

    def stored(self, label: str = "norms") -> Iterator[Stored]:
        yield Stored(f"{self.name}.weight", (self.width,), "norms", label, mean=1)
        if self.bias:
            yield Stored(f"{self.name}.bias", (self.width,), "norms", label)

    def saved(self) -> int:
        """Its input and a deviation; then LayerNorm keeps a mean, and RMSNorm the scaled input."""
        return 2 * self.width.size + 1 if self.kind == "rms" else self.width.size + 2


def describe_norm(config: TransformerConfig, name: str, width: Width | None = None) -> Norm:
    width = width or Width("d", config.d_model)
    return Norm(name, width, config.norm, bias=config.norm == "layer" and config.norm_bias)


@dataclass(frozen=True)
class Step:
    """One step of a forward pass, under its trace name."""

    name: str
    input: Shape
    output: Shape
    weights: dict[str, Shape] = field(default_factory=dict)
    weights_per_head: dict[str, Shape] = field(default_factory=dict)


@dataclass(frozen=True)
class State:
    """What a mixer keeps of a sequence between the steps of decoding."""

    kind: Literal["full", "windowed", "latent", "recurrent", "source"]
    per_token: int = 0  # numbers
    per_sequence: int = 0
    window: int | None = None
    running_sums: int = 0  # further numbers for each sequence, which 16 bits would not hold well

    def tokens(self, src_len: int, tgt_len: int) -> int:
        """How many it holds when it has read this many."""
        return src_len if self.kind == "source" else min(tgt_len, self.window or tgt_len)


@dataclass(frozen=True)
class Call:
    """The sizes of one call of a part."""

    rows: int
    queries: int
    keys: int
    cached: bool = False  # a step of decoding, in which all keys but the new ones are in the cache
    fused: bool = False  # attention never holds its matrix of scores
    number: int = 4  # the bytes of one
    position_rows: int = 1  # 1 if all the rows share their positions

    def bytes(self, tokens: int, **numbers_per_token: int) -> Bytes:
        size = self.rows * tokens * self.number
        return Counter({part: size * numbers for part, numbers in numbers_per_token.items()})


@dataclass(frozen=True)
class Part(ABC):
    """A mixer or a feed-forward. `config` is that of its layer, and names are relative to it."""

    config: TransformerConfig
    stack: Stack
    name: str  # self_attention, cross_attention or feed_forward

    title: ClassVar[str]  # for people
    tag: ClassVar[str]  # in a formula, for the layers that have this part and not another
    # The traced steps that go into its `kernel` and come out, in the order of the call.
    kernel_arguments: ClassVar[tuple[str, ...]] = ()
    kernel_results: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def maps(self) -> list[LinearMap]:
        """Its linear maps, in the order of their calls."""

    def norms(self) -> list[Norm]:
        """Those inside it. The ones around it are the layer's."""
        return []

    def arrays(self) -> list[Stored]:
        """Its weights that are neither in a linear map nor in a norm."""
        return []

    @abstractmethod
    def steps(self, call: Call) -> list[Step]:
        """What is traced, in the order computed. A step is named after the attribute that gives
        it, or in `kernel_arguments` or `kernel_results`. The last is the result, and has no name.
        """

    def state(self) -> State | None:
        return None

    def multiply_adds(self, call: Call) -> dict[str, int]:
        """For one row, by kind of work. Unless a part says more, those of its linear maps."""
        sources = 0 if call.cached else call.keys
        work = sum(
            (sources if x.reads == "source" else call.queries) * x.d_in.size * x.d_out.size
            for x in self.maps()
        )
        return {"feed_forward" if self.name == "feed_forward" else "projections": work}

    @abstractmethod
    def saved(self, call: Call) -> Bytes:
        """What autograd keeps for the backward pass of the PyTorch part as it is written."""

    @abstractmethod
    def widest(self, call: Call) -> int:
        """The most numbers that one row's temporaries hold at once."""

    def notes(self) -> list[str]:
        """What is particular to it, in a few words each."""
        return []

    def idle_parameters(self) -> int:
        """Those that any one token does not go through."""
        return 0

    def without_gradient(self) -> list[str]:
        """The weights whose gradient is zero whatever the input."""
        return [x.name for x in self.arrays() if x.kind == "buffers"]

    @property
    def keeps_mask(self) -> bool:
        """Whether autograd keeps the mask that the stack's layers share. `saved` leaves it out."""
        return False

    @property
    def d(self) -> Width:
        return Width("d", self.config.d_model)

    def stored(self) -> list[Stored]:
        """All of its weights but the norms'."""
        return [*(x for linear in self.maps() for x in linear.stored()), *self.arrays()]

    def shapes(self, module: str) -> dict[str, Shape]:
        """The weights of one of its maps, norms or other modules."""
        every = *self.stored(), *(x for norm in self.norms() for x in norm.stored())
        prefix = f"{module}."
        return {x.name.removeprefix(prefix): x.shape for x in every if x.name.startswith(prefix)}

    def linear_step(self, name: str, call: Call, *axes: int, as_result: bool = False) -> Step:
        """The step of one of its linear maps. `axes` split its output into heads."""
        linear = next(x for x in self.maps() if x.name == name)
        tokens = call.rows, call.keys if linear.reads == "source" else call.queries
        assert not axes or math.prod(axes) == linear.d_out.size
        per_head = {key: (*x[:-1], axes[-1]) for key, x in self.shapes(name).items() if axes}
        shapes = (*tokens, linear.d_in.size), (*tokens, *(axes or [linear.d_out.size]))
        return Step("" if as_result else name, *shapes, self.shapes(name), per_head)
