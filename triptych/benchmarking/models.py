"""Our three implementations as contestants, and getting the same weights to each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from triptych.benchmarking.contest import IMPORTS, Contestant, Runner, Seat, Task
from triptych.benchmarking.records import Kind
from triptych.models.checkpoints.native import write_checkpoint
from triptych.models.load import LoadedModel, load
from triptych.models.running.backends import IMPLEMENTATIONS, LABELS, device_for
from triptych.models.sources import Source, resolve
from triptych_specs.config import TransformerConfig

ADJECTIVES: dict[Kind, str] = {
    "written": "as written",
    "compiled": "compiled",
    "tuned": "tuned",
    "bfloat16": "bfloat16",
}
# Flax as written is under `jax.jit` already.
_ONLY_IN = {"compiled": ("torch",), "bfloat16": ("torch", "flax")}


@dataclass(frozen=True)
class Stored:
    """A model that any process can read from disk, a tensor at a time."""

    location: str
    config: TransformerConfig

    @classmethod
    def of(cls, source: Source, scratch: Path, seed: int = 0) -> Self:
        """A bare config's random weights are written under `scratch`, once."""
        if source.checkpoint is not None:
            return cls(source.name, source.config)
        folder = scratch / f"weights-{hash((source.config.model_dump_json(), seed))}"
        if not folder.exists():
            folder.mkdir()
            write_checkpoint(folder, source.config, source.weights("float32", seed))
        return cls(str(folder), source.config)

    def source(self) -> Source:
        return resolve(self.location, dict(self.config))

    def load(
        self, impl: str, kind: Kind, device: str = "cpu", dtype: str = "float32"
    ) -> LoadedModel:
        return load(
            self.location,
            impl,
            dtype="bfloat16" if kind == "bfloat16" else dtype,
            device=device_for(impl, device),
            optimize=kind in ("tuned", "bfloat16"),
            overrides=dict(self.config),
        )


def ours(
    build: Callable[[str, Kind, Task, Seat], Runner],
    *kinds: Kind,
    among: Sequence[str] = IMPLEMENTATIONS,
) -> list[Contestant]:
    """A contestant of each kind for each implementation, from `build(impl, kind, task, seat)`."""
    return [
        Contestant(
            f"{impl}-{kind}",
            f"{LABELS[impl]}, {ADJECTIVES[kind]}",
            kind,
            partial(build, impl, kind),
            IMPORTS[impl],
            reduced_precision=kind == "bfloat16",
        )
        for kind in kinds
        for impl in _ONLY_IN.get(kind, among)
    ]
