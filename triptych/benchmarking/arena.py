"""Running contestants against each other under the same conditions."""

import math
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from triptych.benchmarking.contest import Contestant, Seat, Workload
from triptych.benchmarking.process import Process, Withdrawn
from triptych.benchmarking.records import Entry, Race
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
    enough_seconds: float = math.inf  # whoever has been timed for so long sits out the rest
    profile: bool = False
    progress: Progress = quiet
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
                get_backend("flax", self.device)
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

    def race(
        self, workload: Workload, contestants: Sequence[Contestant], rounds: int | None = None
    ) -> Race:
        """Check each contestant's first output, then time those that are right, in turns.

        With 0 rounds there is only the first call, which is enough to measure memory.
        """
        rounds = self.rounds if rounds is None else rounds
        with ExitStack() as stack:
            self.progress(f"{workload.name}: starting the contestants")
            lanes = [stack.enter_context(closing(_Lane(one, self))) for one in contestants]
            # Building is not timed, so all build at once. No clock starts until all have finished.
            for lane in lanes:
                lane.start(workload)
            for lane in filter(_Lane.is_running, lanes):
                lane.await_build()
            for lane in filter(_Lane.is_running, lanes):
                self.progress(f"{workload.name}: checking {lane.contestant.label}")
                lane.first_call(workload)
            for number in range(rounds):
                self.progress(f"{workload.name}: round {number + 1} of {rounds}")
                # Every other round runs backwards, so that a drifting machine favours nobody.
                for lane in filter(_Lane.is_running, lanes[:: -1 if number % 2 else 1]):
                    lane.take_turn()
            for lane in filter(_Lane.is_running, lanes):
                if self.profile and rounds and lane.contestant.profiled and self.device == "cpu":
                    lane.profile()
        return Race(
            name=workload.name,
            title=workload.title,
            error_measure=workload.error_measure,
            tolerance=workload.tolerance,
            useful_flops=workload.useful_flops,
            tokens=workload.tokens,
            weights_read=workload.weights_read,
            config=workload.config and workload.config.model_dump(mode="json"),
            entries=[lane.entry for lane in lanes],
        )


class _Lane:
    """One contestant's way through a race, and what has been measured of it so far."""

    def __init__(self, contestant: Contestant, arena: Arena) -> None:
        self.contestant, self._arena = contestant, arena
        self.entry = Entry(
            name=contestant.name,
            label=contestant.label,
            kind=contestant.kind,
            reduced_precision=contestant.reduced_precision,
        )
        self.process = Process(arena.cores)
        self._build_limit = max(arena.time_limit, Arena.time_limit)
        self._limit = min(arena.time_limit, contestant.time_limit or math.inf)

    def is_running(self) -> bool:
        return self.entry.status == "ok"

    def start(self, workload: Workload) -> None:
        with self._may_withdraw():
            if options := self.contestant.unsupported(workload.config):
                raise Withdrawn("unsupported", f"it has no {first_few(options)}")
            seat = Seat(self._arena.device, len(self._arena.cores), self._arena.scratch)
            self.process.send((self.contestant, workload.task, seat))

    def await_build(self) -> None:
        with self._may_withdraw():
            self.process.receive(self._build_limit)

    def first_call(self, workload: Workload) -> None:
        with self._may_withdraw():
            measures, output = self._ask(None)
            error = workload.error(output)
            if not math.isfinite(error):
                raise Withdrawn("wrong", "its output has NaN, infinity or another shape")
            self.entry.error = error
            if workload.equal_tokens:
                self.entry.equal_tokens = workload.equal_tokens(output)
            if error > workload.tolerance and self.entry.in_float32:
                raise Withdrawn("wrong", f"error {error:.2g} is above {workload.tolerance:g}")
            self.entry = self.entry.model_copy(update=measures)

    def take_turn(self) -> None:
        times = self.entry.seconds
        if times and (self.entry.first_call_seconds or 0) + sum(times) + times[-1] > self._limit:
            return
        if sum(times) >= self._arena.enough_seconds:
            return
        with self._may_withdraw():
            turn = self._ask(self._arena.turn_seconds)
            times += turn
            self.entry.round_seconds.append(statistics.median(turn))

    def profile(self) -> None:
        with suppress(Withdrawn):  # its times stand even so
            self.entry.profile = self._ask("profile")

    def close(self) -> None:
        self.process.close()

    def _ask(self, message: float | str | None) -> Any:
        self.process.send(message)
        return self.process.receive(self._limit)

    @contextmanager
    def _may_withdraw(self) -> Iterator[None]:
        try:
            yield
        except Withdrawn as reason:
            self.entry.status, self.entry.detail = reason.status, reason.detail
            self.entry.seconds, self.entry.round_seconds = [], []
            self.close()
