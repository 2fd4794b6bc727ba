"""What a run measured, which is also the format of its JSON. See docs/benchmarks.md."""

import statistics
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveFloat, computed_field

FORMAT_VERSION = 1

Kind = Literal["written", "compiled", "tuned", "bfloat16", "peer"]
Status = Literal["ok", "wrong", "failed", "not installed", "too slow", "unsupported"]
Count = Annotated[int, Field(ge=0, lt=2**80)]
Size = Annotated[Count, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Entry(Record):
    """One contestant in one race. Only one whose status is "ok" has `seconds`."""

    name: str
    label: str
    kind: Kind
    status: Status = "ok"
    detail: str = ""  # why the status is not "ok"
    reduced_precision: bool = False  # its arithmetic is coarser than float32's
    share_in_16_bits: Share = 0  # of its matrices' elements, where that changes none of them
    error: float | None = None
    equal_tokens: Share | None = None  # of the generated ones, place by place
    first_call_seconds: PositiveFloat | None = None
    first_result_seconds: PositiveFloat | None = None  # importing, loading and the first call
    seconds: list[PositiveFloat] = []  # every timed call after the first
    round_seconds: list[PositiveFloat] = []  # the median of each of its turns
    run_seconds: list[PositiveFloat] = []  # the median of each run, where there were several
    import_bytes: Count | None = None  # resident once its libraries are imported
    peak_bytes: Count | None = None  # from the process's start to the end of the first call
    call_bytes: Count | None = None  # what the first call added to the built model
    length: Count | None = None  # of the input, in a race that varies it
    profile: dict[str, float] = {}  # the functions that take most of a call, and their shares

    @property
    def in_float32(self) -> bool:
        return not self.reduced_precision and self.kind != "bfloat16"

    @property
    def side(self) -> str:
        """The framework or the peer, which a label names before its variant."""
        return self.label.rpartition(", ")[0] or self.label

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median_seconds(self) -> float | None:
        return statistics.median(self.run_seconds or self.seconds) if self.seconds else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def quartile_seconds(self) -> tuple[float, float] | None:
        if len(self.seconds) < 2:
            return None
        lower, _, upper = statistics.quantiles(self.seconds, method="inclusive")
        return lower, upper

    def per_second(self, amount: int | None) -> float | None:
        return amount / self.median_seconds if amount and self.median_seconds else None


class Machine(Record):
    cpu: str
    cores: Count
    threads: Count
    memory_bytes: Count
    system: str
    device: str
    gpu: str | None = None
    blas: str  # NumPy's library, and the kernel that it chose
    versions: dict[str, str]
    matmul_flops_per_second: dict[str, PositiveFloat] = {}  # by library, with `profile`
    read_bytes_per_second: PositiveFloat | None = None  # from memory; measured with `profile`

    @property
    def best_rate(self) -> float | None:
        return max(self.matmul_flops_per_second.values(), default=None)


class Race(Record):
    """One workload's entries. `measure` says which of their figures it is about."""

    name: str
    title: str
    measure: Literal["time", "peak memory", "memory by length"] = "time"
    error_measure: str
    tolerance: float
    agreement: list[str] = []  # the lines of `diff`'s answer, for a user's own models
    point: dict[str, Size] = {}  # the sizes that a sweep varies
    amount: Size | None = None  # of `unit` in one call, which throughput counts
    unit: str = "tokens"
    useful_flops: Count | None = None  # of one call, padding excluded
    tokens: Count | None = None  # that one call trains on
    weights_read: Count | None = None  # numbers that a call must fetch from memory, when decoding
    pace_seconds: PositiveFloat | None = None  # of a fixed loop, which shows a machine's drift
    runs: Count = 1
    # Results may be merged from several runs. Where these are empty, the file's own hold.
    command: str = ""
    date: str = ""
    machine: Machine | None = None
    config: dict[str, JsonValue] | None = None  # of the model, with the overrides applied
    overrides: dict[str, JsonValue] = {}
    entries: list[Entry] = []
    targets: list[JsonValue] = []  # only in files from version 0.1: kept, and never shown

    def timed(self, kind: Kind | None = None) -> list[Entry]:
        """The entries that have a time, fastest first."""
        timed = [entry for entry in self.entries if entry.seconds and kind in (None, entry.kind)]
        return sorted(timed, key=lambda entry: entry.median_seconds or 0)

    def fastest(self) -> Entry | None:
        """Of those that compute in float32, if any does."""
        return min(self.timed(), key=lambda entry: not entry.in_float32, default=None)

    def throughput(self, entry: Entry) -> float | None:
        return entry.per_second(self.amount or self.tokens or 1)

    @property
    def throughput_unit(self) -> str:
        return f"{self.unit if self.amount or self.tokens else 'calls'} a second"


class Run(Record):
    """All the races on one machine."""

    format_version: int = FORMAT_VERSION
    date: str
    command: str = ""
    machine: Machine
    workloads: list[Race]

    @property
    def ok(self) -> bool:
        """Whether every output that was given agreed with the reference."""
        return all(entry.status != "wrong" for race in self.workloads for entry in race.entries)
