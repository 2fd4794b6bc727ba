"""Running contestants against each other under the same conditions."""

import math
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from triptych.benchmarking.contest import Contestant, Seat, Workload
from triptych.benchmarking.process import Process, Withdrawn
from triptych.benchmarking.records import Race
from triptych.models.running.backends import get_backend
from triptych.system.hardware import usable_cores
from triptych.system.terminal import Progress, quiet
from triptych_specs.errors import InputError, first_few, require_at_least, require_at_most

MOST_ROUNDS = 10_000


@dataclass
class Arena:
    """The conditions of a run. Inside `with`, `scratch` is a folder that lasts until its end."""

    threads: int | None = None  # None: every core that this process may use
    device: str = "cpu"
    rounds: int = 5
    turn_seconds: float = 0.2  # a turn is one call, or as many as fill this
    time_limit: float = 600  # seconds for one contestant's calls in one race
    profile: bool = False
    progress: Progress = quiet
    on_device: str = field(init=False, default="torch")  # a framework that has the device
    cores: list[int] = field(init=False)
    scratch: Path = field(init=False)

    def __post_init__(self) -> None:
        if sys.platform == "win32":
            raise InputError(
                "bench does not run on Windows, where it can neither hand its contestants a pipe "
                "nor read their peak memory: use WSL"
            )
        require_at_least(1, threads=self.threads, rounds=self.rounds)
        require_at_most(MOST_ROUNDS, rounds=self.rounds)
        if not 0 < self.time_limit <= 1e6:
            raise InputError(f"time_limit must be above 0 and at most 1e6, not {self.time_limit}")
        try:
            get_backend("torch", self.device)
        except InputError as error:
            # One framework with the device is enough: the other is then shown as failed.
            try:
                self.on_device = get_backend("flax", self.device).name
            except InputError:
                raise error from None
        cores = usable_cores()
        if self.threads is not None and self.threads > len(cores):
            raise InputError(f"threads is {self.threads}, but there are {len(cores)} cores to use")
        self.cores = cores[: self.threads]

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="triptych-bench-")
        self.scratch = Path(self._folder.name)
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def race(self, workload: Workload, contestants: Sequence[Contestant]) -> Race:
        """Check each contestant's first output, then time those that are right, in turns.

        To measure memory, the first call is enough.
        """
        race, paces = workload.race.model_copy(), []
        rounds = self.rounds if race.measure == "time" else 0
        with ExitStack() as stack:
            lanes = [stack.enter_context(closing(_Lane(x, workload, self))) for x in contestants]
            self._each(lanes, _Lane.send_task)
            self._each(lanes, _Lane.await_start)
            # From here on, only one process works at a time.
            self._each(lanes, _Lane.first_result)
            for number in range(rounds):
                self.progress(f"{race.title}: round {number + 1} of {rounds}")
                paces.append(timeit.timeit("sum(range(1000))", number=1000))
                # Every other round runs backwards, so that a drifting machine favours nobody.
                self._each(lanes[:: -1 if number % 2 else 1], _Lane.take_turn)
            if self.profile and rounds and self.device == "cpu":
                self._each([x for x in lanes if x.entry.name == "torch-tuned"], _Lane.profile)
        race.config = workload.config.model_dump(mode="json") if workload.config else None
        race.pace_seconds = statistics.median(paces) if paces else None
        race.entries = [lane.entry for lane in lanes]
        return race

    def _each(self, lanes: Iterable["_Lane"], step: Callable[["_Lane"], None]) -> None:
        for lane in (x for x in lanes if x.entry.status == "ok"):
            try:
                step(lane)
            except Withdrawn as reason:
                lane.entry.status, lane.entry.detail = reason.status, reason.detail
                lane.entry.seconds, lane.entry.round_seconds = [], []
                lane.close()


class _Lane(Process):
    """One contestant's way through a race, and what has been measured of it so far."""

    def __init__(self, contestant: Contestant, workload: Workload, arena: Arena) -> None:
        super().__init__(arena.cores)
        self._contestant, self._workload, self._arena = contestant, workload, arena
        self._loading_limit = max(arena.time_limit, Arena.time_limit)
        self.entry = contestant.entry(length=workload.race.point.get("length"))

    def send_task(self) -> None:
        if options := self._contestant.unsupported(self._workload.config):
            raise Withdrawn("unsupported", f"it has no {first_few(options)}")
        seat = Seat(self._arena.device, len(self._arena.cores), self._arena.scratch)
        self.send((self._contestant, self._workload.task, seat))

    def await_start(self) -> None:
        self.receive(self._loading_limit)

    def first_result(self) -> None:
        workload, tolerance = self._workload, self._workload.race.tolerance
        self._arena.progress(f"{workload.race.title}: starting {self.entry.label}")
        self.ask("load", self._loading_limit)
        measures, output = self.ask("call", self._arena.time_limit)
        if not math.isfinite(error := workload.error(output)):
            raise Withdrawn("wrong", "its output has NaN, infinity or another shape")
        self.entry.error = error
        if workload.equal_tokens:
            self.entry.equal_tokens = workload.equal_tokens(output)
        if error > tolerance and self.entry.in_float32:
            raise Withdrawn("wrong", f"error {error:.2g} is above {tolerance:g}")
        self.entry = self.entry.model_copy(update=measures)

    def take_turn(self) -> None:
        times, limit = self.entry.seconds, self._arena.time_limit
        if not times or (self.entry.first_call_seconds or 0) + sum(times) + times[-1] <= limit:
            turn = self.ask(self._arena.turn_seconds, limit)
            times += turn
            self.entry.round_seconds.append(statistics.median(turn))

    def profile(self) -> None:
        with suppress(Withdrawn):  # its times stand even so
            self.entry.profile = self.ask("profile", self._arena.time_limit)
