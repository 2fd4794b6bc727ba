"""A model's figures at one batch size and length."""

from dataclasses import asdict, dataclass
from functools import cached_property, partial

from triptych.counting import fitting
from triptych.counting.conventions import Conventions, explain
from triptych.counting.rows import Row, parameter_rows
from triptych.counting.subject import PARTS, Subject
from triptych.models.costs import formulas
from triptych.models.costs.activations import Activations
from triptych.models.costs.formulas import BYTES_PER_NUMBER
from triptych.models.costs.state import state_bytes
from triptych.models.costs.training import Setup, Sizes
from triptych.system.config_files import Table
from triptych_specs.counts import ParameterCount, symbol_values
from triptych_specs.shapes import Step, walk_shapes


@dataclass(frozen=True)
class WithOthers(ParameterCount):
    """For a model with parameters that ours never has, such as a vision tower's."""

    other: int = 0

    @property
    def total(self) -> int:
        return super().total + self.other


@dataclass(repr=False, kw_only=True)
class Figures(Subject):
    """`to_dict()` holds all of it; docs/counts.md says what each figure means."""

    batch_size: int
    src_len: int
    tgt_len: int
    setup: Setup
    budget: int | None  # bytes
    expected: int | None
    only: str | None  # the one table to print

    @cached_property
    def parameters(self) -> ParameterCount:
        x = self.parts
        five = (
            x["embeddings"],
            x["mixers"],
            x["feed_forward"] + x["experts"],
            x["norms"],
            x["output"],
        )
        other = x.total() - sum(five)
        return WithOthers(*five, other) if other else ParameterCount(*five)

    @property
    def active_parameters(self) -> int | None:
        """Those that one token of text goes through."""
        return None if self.idle is None else self.parts.total() - self.idle - self.towers

    @cached_property
    def rows(self) -> list[Row]:
        return list(parameter_rows(self.config)) if self.config else []

    @cached_property
    def shapes(self) -> list[Step]:
        return walk_shapes(*self._sizes) if self._sizes else []

    @cached_property
    def flops(self) -> dict[str, int]:
        if not (sizes := self._sizes):
            return {}
        forward = formulas.forward_flops(*sizes)
        return {
            "forward": forward.total,
            "training_step": formulas.training_flops(*sizes),
            "decoding_step": formulas.decoding_flops(*sizes),
            **{f"forward_{part}": flops for part, flops in asdict(forward).items()},
            "beyond_windows": formulas.flops_beyond_windows(*sizes),
        }

    @property
    def activations(self) -> Activations | None:
        """In float32."""
        return self._sizes and self.setup.activations(self._sizes, "float32")

    @cached_property
    def memory(self) -> dict[str, dict[str, int | None]]:
        """By dtype, then by use."""

        def held(dtype: str) -> dict[str, int | None]:
            if self._sizes:
                return {**self.setup.held_bytes(self._sizes, dtype, self.towers)}
            cache = (
                None if self.states is None else self.state_at(self.batch_size, self.tgt_len, dtype)
            )
            unknown = {
                "gathered_weights": None if self.setup.devices > 1 else 0,
                "activations": None,
            }
            return {**self.setup.shares(self.parts.total(), dtype), "kv_cache": cache, **unknown}

        return {dtype: held(dtype) for dtype in BYTES_PER_NUMBER}

    @cached_property
    def state(self) -> dict[str, dict[str, int]] | None:
        """By kind: how many layers have it, and its bytes in each dtype."""
        if self.states is None:
            return None
        sizes = self.states, self.batch_size, self.src_len, self.tgt_len
        return {
            kind: {"layers": sum(n for (own, _), n in self.states.items() if own == kind)}
            | {dtype: state_bytes(*sizes, dtype)[kind] for dtype in BYTES_PER_NUMBER}
            for kind, _ in self.states
        }

    @property
    def usual(self) -> str:
        """The column of `weights_and_state` that most people will meet."""
        return "published" if self.published else self.dtype

    def state_at(self, rows: int, tokens: int, dtype: str) -> int:
        assert self.states is not None
        return state_bytes(self.states, rows, self.src_len, tokens, dtype).total()

    def held_at(self, column: str, rows: int, tokens: int) -> int:
        """The weights and the state on one device, as published or all in one dtype."""
        if column == "published" and self.published:
            weights, dtype = self.published.bytes, self.dtype
        else:
            weights, dtype = self.parts.total() * BYTES_PER_NUMBER[column], column
        return -(-weights // self.setup.devices) + self.state_at(rows, tokens, dtype)

    @cached_property
    def weights_and_state(self) -> dict[str, dict[str, float]] | None:
        """What the budget holds, if nothing else takes any of it."""
        if self.budget is None or self.states is None:
            return None
        sizes = self.budget, self.batch_size, self.tgt_len, self.max_len
        columns = dict.fromkeys([*["published"] * bool(self.published), *BYTES_PER_NUMBER])
        return {x: fitting.most_that_fits(partial(self.held_at, x), *sizes) for x in columns}

    @cached_property
    def largest_batch(self) -> dict[str, dict[str, float | None]] | None:
        """By dtype, for inference and for training."""
        if self.budget is None or self.weights_and_state is None:
            return None
        if not self._sizes:
            alone = self.weights_and_state
            return {
                x: {"inference": alone[x]["largest_batch"], "training": None}
                for x in BYTES_PER_NUMBER
            }
        asked = self.setup, self._sizes, self.towers, self.budget
        return {x: {**fitting.largest_batches(*asked, x)} for x in BYTES_PER_NUMBER}

    @cached_property
    def devices_needed(self) -> dict[str, dict[str, int | None]] | None:
        if self.budget is None or not self._sizes:
            return None
        asked = self.setup, self._sizes, self.towers, self.budget
        return {dtype: fitting.devices_needed(*asked, dtype) for dtype in BYTES_PER_NUMBER}

    @cached_property
    def explanations(self) -> list[Conventions]:
        return [] if self.expected is None else explain(self, self.expected)

    def to_dict(self) -> Table:
        activations = self.activations
        result: Table = {
            "model": self.name,
            "counted_by": f"transformers.{self.built_as}" if self.built_as else "formulas",
            "config": self.config.model_dump() if self.config else self.table,
            "batch_size": self.batch_size,
            "src_len": self.src_len,
            "tgt_len": self.tgt_len,
            "parameters": {"total": self.parameters.total, **asdict(self.parameters)},
            "parts": {part: self.parts[part] for part in PARTS},
            "active_parameters": self.active_parameters,
            "formula": self.rows[-1].formula if self.rows else None,
            "symbols": symbol_values(self.config) if self.config else {},
            "rows": [asdict(row) for row in self.rows],
            "shapes": [asdict(step) for step in self.shapes],
            "flops": self.flops,
            "setup": asdict(self.setup),
            "memory": self.memory,
            "state": self.state,
            "activations": activations and {"total": activations.total, **asdict(activations)},
            "published": self.published and asdict(self.published),
            "stored": self.stored and asdict(self.stored),
            "notes": self.notes,
        }
        if self.expected is not None:
            found = [[asdict(convention) for convention in each] for each in self.explanations]
            result["expect"] = {"total": self.expected, "explanations": found}
        if self.budget is not None:
            result["fits"] = {
                "bytes": self.budget,
                "weights_and_state": self.weights_and_state,
                "largest_batch": self.largest_batch,
                "devices_needed": self.devices_needed,
            }
        return result

    @property
    def _sizes(self) -> Sizes | None:
        return (self.config, self.batch_size, self.src_len, self.tgt_len) if self.config else None
