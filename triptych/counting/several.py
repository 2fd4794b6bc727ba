"""Several models in one table, and their memory against the context."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.counting.count import Count, count
from triptych.counting.tables import expectation, figure_of
from triptych.models.sources import ModelName
from triptych.system.config_files import Table
from triptych.system.display import Displayable
from triptych.system.plotting import LINE_COLOURS, new_figure
from triptych.system.terminal import format_bytes, printable, table
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WITHOUT_A_LIMIT = 2**20  # tokens to plot


@dataclass(repr=False)
class Counts(Displayable):
    counts: list[Count]
    refused: dict[str, str]  # why each of the others could not be counted

    def to_dict(self) -> Table:
        return {"models": [x.to_dict() for x in self.counts], "refused": self.refused}

    def __rich__(self) -> RenderableType:
        fits = ["longest\ncontext", "largest\nbatch"] * any(x.budget for x in self.counts)
        rows = table("model", "parameters\nand active", "weights", "state\nand tokens", *fits)
        for column in rows.columns[1:]:  # a name may be folded, but no figure
            column.no_wrap = True
        for x in self.counts:
            weights = x.published.bytes if x.published else x.memory[x.dtype]["weights"]
            most = (x.weights_and_state or {}).get(x.usual, {})
            rows.add_row(
                f"{self._name(x)}\n({'transformers' if x.built_as else 'formulas'})",
                f"{x.parameters.total:,}\n{figure_of(x.active_parameters)}",
                f"{figure_of(weights, format_bytes)}\n{_stored_as(x):.10}",
                f"{figure_of(x.memory[x.dtype]['kv_cache'], format_bytes)}\n{x.tgt_len:,}",
                *(figure_of(most.get(key.replace("\n", "_"))) for key in fits),
            )
        notes = [f"{self._name(x)}: {' '.join(x.notes)}" for x in self.counts if x.notes]
        answers = (part for x in self.counts for part in expectation(x, f"{self._name(x)}: "))
        return Group(rows, *(Text(f"\n{printable(note)}", "dim") for note in notes), *answers)

    def plot(self) -> "Figure":
        """A matplotlib figure of each model's weights and state, up to its longest context."""
        known = [x for x in self.counts if x.states is not None]
        if not known:
            raise InputError("there is nothing to plot, since no model's state is known")
        with new_figure(9, 4 + len(known) / 6) as figure:
            whole, alone = figure.subplots(1, 2)
            for index, x in enumerate(known):
                lengths = [round((x.max_len or _WITHOUT_A_LIMIT) ** (n / 200)) for n in range(201)]
                line, rows = ("-", "--", "-.")[index // len(LINE_COLOURS) % 3], x.batch_size
                held = [x.held_at(x.usual, rows, n) / 1e9 for n in lengths]
                state = [x.state_at(rows, n, x.dtype) / 1e9 or math.nan for n in lengths]
                whole.loglog(lengths, held, line, label=f" {self._name(x)} ({_stored_as(x)})")
                alone.loglog(lengths, state, line)
            if budget := known[0].budget:
                whole.axhline(budget / 1e9, color="black", ls=":", label=format_bytes(budget))
            whole.set(xlabel="context, in tokens", ylabel="weights and state, in GB")
            alone.set(xlabel="context, in tokens", ylabel="state alone, in GB")
            figure.legend(loc="outside lower center")
        return figure

    def _name(self, count: Count) -> str:
        """Without its folder, if all have the same."""
        folders = {x.name.rstrip("/").rpartition("/")[0] for x in self.counts}
        name = count.name.removeprefix(f"{min(folders)}/") if len(folders) == 1 else count.name
        return printable(name.removesuffix(".json"))


def count_all(models: Iterable[ModelName], **options: Any) -> Counts:
    """`count` each with the same options. One that cannot be counted does not stop the others."""
    result = Counts([], {})
    for model in models:
        try:
            result.counts.append(count(model, **options))
        except InputError as error:
            result.refused[str(model)] = str(error)
    return result


def _stored_as(count: Count) -> str:
    return printable(count.published.format) if count.published else f"in {count.dtype}"
