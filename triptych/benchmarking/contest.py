"""What a benchmark is made of: a workload, and contestants that each do it their own way."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from triptych.benchmarking.records import Entry, Kind, Race
from triptych.models.running.backends import Backend, device_for, get_backend
from triptych.verify.user_models.arrays import is_a
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.options import options_of

Task = TypeVar("Task")  # what every contestant is given
Returned = TypeVar("Returned")  # by a timed call
Output = TypeVar("Output")  # what is checked

IMPORTS = {"torch": ("torch",), "flax": ("jax", "flax.nnx"), "numpy": ("numpy",)}


@dataclass(frozen=True)
class Runner(Generic[Returned]):
    """`call` is timed, and returns only once its work is done. `read` is not timed.

    It turns what the first call returned into what the workload's `error` takes.
    """

    call: Callable[[], Returned]
    read: Callable[[Returned], object] = lambda output: output
    model: object = None  # one of ours, which may say how it keeps its weights


@dataclass
class Seat:
    """What a contestant is given inside its own process."""

    device: str
    threads: int
    scratch: Path  # a folder that all share until the run ends
    for_life: ExitStack = field(default_factory=ExitStack)  # settings that last as long as it does
    untimed_seconds: float = 0

    def clock(self) -> float:
        return time.perf_counter() - self.untimed_seconds

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Stop the clock, for work that only the benchmark needs."""
        start = time.perf_counter()
        yield
        self.untimed_seconds += time.perf_counter() - start

    def backend(self, impl: str) -> Backend:
        """An implementation on the device, with no gradients and no TF32 from now on."""
        backend = get_backend(impl, device_for(impl, self.device))
        self.for_life.enter_context(backend.running())
        return backend

    def finished(self, array: Returned) -> Returned:
        """The array, once it is computed: JAX, MLX and CUDA all return before that."""
        if getattr(array, "is_cuda", False):
            sys.modules["torch"].cuda.synchronize()
        elif is_a(array, "mlx.core", "array"):
            sys.modules["mlx.core"].eval(array)
        return array.block_until_ready() if hasattr(array, "block_until_ready") else array


@dataclass(frozen=True)
class Contestant(Generic[Task]):
    """`build(task, seat)` runs in another process, so it must be picklable."""

    name: str
    label: str
    kind: Kind
    build: Callable[[Task, Seat], Runner]
    imports: tuple[str, ...]  # if one is absent, the contestant is "not installed"
    reduced_precision: bool = False  # it promises no tolerance: its error is only reported
    supports: Set[str] | None = None  # the config options that it can run; None is all of them

    def unsupported(self, config: TransformerConfig | None) -> list[str]:
        if config is None or self.supports is None:
            return []
        return [option for option in options_of(config) if option not in self.supports]

    def entry(self, **measured: object) -> Entry:
        known = {x: getattr(self, x) for x in ("name", "label", "kind", "reduced_precision")}
        return Entry.model_validate(known | measured)

    @property
    def aliases(self) -> set[str]:
        """The words that choose it: `torch-tuned` answers to `torch` and `tuned` too."""
        return {self.name, self.name.partition("-")[0], self.kind}


@dataclass(frozen=True)
class Workload(Generic[Output]):
    race: Race  # its description, with no entries yet
    task: object  # pickled, and given to every contestant
    error: Callable[[Output], float]  # of an output against the reference
    config: TransformerConfig | None = None
    equal_tokens: Callable[[Output], float] | None = None  # the share of an output's, when decoding


def choose(contestants: Iterable[Contestant], only: Sequence[str]) -> list[Contestant]:
    """Those that answer to one of the words; all of them if there are no words."""
    return [one for one in contestants if not only or one.aliases.intersection(only)]


def parse_only(only: str | Iterable[str] | None, among: Iterable[Contestant]) -> list[str]:
    """Words, which may be joined by commas, each of which chooses some contestant."""
    parts = [only] if isinstance(only, str) else only or []
    words = [word.strip() for part in parts for word in part.split(",")]
    known = sorted({alias for contestant in among for alias in contestant.aliases})
    for word in words:
        if word not in known:
            hint = did_you_mean(word, known) or f": choose from {', '.join(known)}"
            raise InputError(f"no contestant is called {word!r}{hint}")
    return words
