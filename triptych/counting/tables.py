"""A count as tables that fit 80 columns."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from triptych.counting.figures import Figures
from triptych.counting.subject import PARTS
from triptych.models.costs.training import USES, Setup
from triptych.system.terminal import format_bytes, format_scaled, heading, printable, table
from triptych_specs.counts import symbol_values
from triptych_specs.layers import layer_groups
from triptych_specs.shapes import Shape, Step

_FLOPS = {
    "forward": "forward pass",
    "forward_projections": "  the mixers' linear maps",
    "forward_attention": "  scores and values, or a recurrence",
    "beyond_windows": "    of which beyond the windows",
    "forward_feed_forward": "  feed-forward",
    "forward_output": "  output layer",
    "training_step": "training step",
    "decoding_step": "one cached decoding step, the last",
}
_USES = {
    "adam_state": "Adam state",
    "master_weights": "master weights",
    "gathered_weights": "one layer, gathered",
    "kv_cache": "state (the KV cache)",
    "activations": "activations kept for backward",
}
_WAYS = {
    "mixed_precision": "float32 master weights and Adam state beside 16-bit weights",
    "fused_attention": "attention that keeps no matrix",
    "recompute": "each layer recomputed",
}
_LISTED_BY_NAME = 8
_WIDTH = 80


def render(count: Figures) -> RenderableType:
    chosen = (x for name, each in TABLES.items() if count.only in (None, name) for x in each)
    sections = (_title, expectation, _weights_and_state, _largest_batch, *chosen)
    return Group(*(part for section in sections for part in section(count)))


def figure_of(number: float | None, style: Callable[[float], str] = "{:,}".format) -> str:
    return {None: "unknown", math.inf: "any", 0: "none"}.get(number) or style(number or 0)


def _title(count: Figures) -> Iterator[RenderableType]:
    title = f"{printable(count.name)}: {count.parameters.total:,} parameters"
    if count.active_parameters not in (None, count.parameters.total):
        title += f", {count.active_parameters:,} active for a token"
    yield Text(title, style="bold")
    if count.built_as:
        yield Text(f"Counted on transformers' {count.built_as}, built without storage.")
    yield from (Text(printable(note)) for note in count.notes)


def _parts(count: Figures) -> Iterator[RenderableType]:
    yield heading(f"Parameters{', by our formulas' * bool(count.config)}")
    parts = table("", "exactly", "share")
    for part in filter(count.parts.get, PARTS):
        size = count.parts[part]
        parts.add_row(part.replace("_", "-"), f"{size:,}", f"{size / count.parts.total():.1%}")
    yield parts


def _parameters(count: Figures) -> Iterator[RenderableType]:
    if not count.config:
        return
    total = count.rows[-1]
    yield heading(f"{'The text model' if count.towers else 'The total'} = {total.formula}")
    symbols = ", ".join(f"{name}={n:,}" for name, n in symbol_values(count.config).items())
    yield Text(textwrap.fill(symbols, _WIDTH - 20).replace("=", " = "))
    yield Text()
    parts = table("part, and its formula", "weights", "biases", "norms", "total")
    for section, members in itertools.groupby(count.rows, lambda row: row.section):
        if section != total.section:
            parts.add_row(Text(section, style="italic"))
        for row in members:
            label = Group(Padding(row.label, (0, 0, 0, 2 * (row is not total))))
            if row.total and row is not total:
                label.renderables.append(Padding(Text(row.formula, "cyan not bold"), (0, 0, 0, 4)))
            figures = (f"{n:,}" if n else "-" for n in (row.weights, row.biases, row.norms))
            style = "" if row.kind == "item" else "bold"
            parts.add_row(label, *figures, f"{row.total:,}", style=style)
    yield parts


def _published(count: Figures) -> Iterator[RenderableType]:
    if published := count.published:
        source = "the files' headers" if published.source == "headers" else "config.json"
        yield heading(f"As published, in {printable(published.format)}, going by {source}")
        account = table("", "bytes", "about")
        for kind, size in {**published.parts, "all": published.bytes}.items():
            account.add_row(kind, f"{size:,}", format_bytes(size), style="bold" * (kind == "all"))
        yield account


def _stored(count: Figures) -> Iterator[RenderableType]:
    if count.stored is None:
        return
    yield heading("Stored tensors")
    account = table("", "numbers")
    account.add_row("used", f"{count.stored.used:,}")
    by_kind = sorted(count.stored.unused, key=lambda tensor: tensor.kind)
    for kind, members in itertools.groupby(by_kind, lambda tensor: tensor.kind):
        tensors = list(members)
        account.add_row(f"unused: {kind}", f"{sum(tensor.size for tensor in tensors):,}")
        for tensor in tensors[:_LISTED_BY_NAME]:
            account.add_row(f"  {printable(tensor.name)}", f"{tensor.size:,}", style="dim")
        if rest := tensors[_LISTED_BY_NAME:]:
            size = sum(tensor.size for tensor in rest)
            account.add_row(f"  {len(rest)} more: see --json", f"{size:,}", style="dim")
    account.add_row("stored", f"{count.stored.total:,}", style="bold")
    yield account


def _shapes(count: Figures) -> Iterator[RenderableType]:
    if not count.config:
        yield Text("\nShapes, FLOPs and activations are known only for our own families.")
        return
    lengths = {
        "encoder": f"source length {count.src_len}",
        "decoder": f"target length {count.tgt_len}",
    }
    sizes = ", ".join(lengths[stack] for stack in count.config.stacks)
    yield heading(f"Shapes at batch size {count.batch_size}, {sizes}")
    rows = [("step", "input", "weights", "output"), *_walk(count)]
    widths = (max(len(x) for row in rows for x in row[i].split("\n")) for i in range(4))
    if sum(width + 2 for width in widths) - 2 > _WIDTH:  # most inputs are the line above's output
        rows = [(step, weights, output) for step, _, weights, output in rows]
    walk = table(*rows[0], left=4)
    for row in rows[1:]:
        walk.add_row(*row, style="" if row[-1] else "italic")
    yield walk


def _walk(count: Figures) -> Iterator[tuple[str, ...]]:
    """Each step under a title for its layer and one for its sublayer, so that names are short."""
    names, titles = [step.name for step in count.shapes], set()
    for step in count.shapes:
        label, path = step.name, step.name.split(".")
        if len(path) == 3:  # a layer's result
            continue
        if len(path) > 3:
            layer, sublayer = ".".join(path[:3]), ".".join(path[:4])
            has_steps = any(name.startswith(f"{sublayer}.") for name in names)
            if layer not in titles:
                yield _layer_title(count, layer), "", "", ""
            if has_steps and sublayer not in titles:
                yield f"  {path[3]}", "", "", ""
            titles |= {layer, sublayer}
            label = f"    {''.join(path[4:]) or 'result'}" if has_steps else f"  {path[3]}"
        yield label, _shape(step.input), _weights(step), _shape(step.output)


def _layer_title(count: Figures, layer: str) -> str:
    stack = "encoder" if layer.startswith("encoder") else "decoder"
    are_alike = count.config and len(layer_groups(count.config, stack, by_weights=True)) == 1
    return f"each {stack} layer" if are_alike else f"like {layer}"


def _weights(step: Step) -> str:
    def pair(shapes: dict[str, Shape]) -> str:
        return "+".join(map(_shape, shapes.values()))

    if step.name.endswith(".embedding"):
        tables = {name: shape for name, shape in step.weights.items() if "norm" not in name}
        norm = ["and a norm"] if len(tables) < len(step.weights) else []
        return "\n".join([*map(_shape, tables.values()), *norm])
    if step.weights_per_head:
        return f"{pair(step.weights)}\nhead: {pair(step.weights_per_head)}"
    if step.weights and "weight" not in step.weights:  # the experts' matrices
        return "\n".join(map(_shape, step.weights.values()))
    return pair(step.weights)


def _shape(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"


def _flops(count: Figures) -> Iterator[RenderableType]:
    if not count.flops:
        yield from _shapes(count) if count.only else ()
        return
    yield heading("FLOPs of the matrix products (a multiply-add is 2)")
    flops = table("", "exactly", "about")
    for key, label in _FLOPS.items():
        if value := count.flops[key]:
            flops.add_row(label, f"{value:,}", format_scaled(value, "FLOP"))
    yield flops


def _memory(count: Figures) -> Iterator[RenderableType]:
    setup = count.setup
    where = f" on each of {setup.devices:,} devices" if setup.devices > 1 else ""
    sizes_asked = f"a batch of {count.batch_size:,} and {count.tgt_len:,} tokens"
    yield heading(f"Memory{where}, for {sizes_asked} (1 GB is 10⁹ bytes)")
    memory = table("", *count.memory)
    for use in count.memory["float32"]:
        if any(sizes := [by_use[use] for by_use in count.memory.values()]):
            memory.add_row(_USES.get(use, use), *(format_bytes(x) if x else "-" for x in sizes))
        for kind, state in (count.state or {}).items() if use == "kv_cache" else ():
            held = (format_bytes(state[dtype]) for dtype in count.memory)
            memory.add_row(f"  {kind}, in {state['layers']:,} layers", *held)
    yield memory
    if ways := [words for way, words in _WAYS.items() if getattr(setup, way)]:
        yield Text(f"With {'; '.join(ways)}.")
    if setup.devices > 1:
        yield Text("The shares and what is gathered are estimates.")


def _weights_and_state(count: Figures) -> Iterator[RenderableType]:
    if count.budget is None:
        return
    budget, columns = format_bytes(count.budget), count.weights_and_state
    if columns is None:
        yield heading(f"Whether it fits in {budget} is unknown, as its state is")
        return
    fit = "fit" if columns[count.usual]["bytes"] <= count.budget else "do not fit"
    how = "As published" if count.published else f"In {count.dtype}"
    yield heading(f"{how}, its weights and state {fit} in {budget}")
    most = table("if nothing else takes any", *columns)
    most.add_row("they take", *(format_bytes(x["bytes"]) for x in columns.values()))
    for key in ("longest_context", "largest_batch") if count.states else ():
        most.add_row(key.replace("_", " "), *(figure_of(x[key]) for x in columns.values()))
    yield most


def _largest_batch(count: Figures) -> Iterator[RenderableType]:
    if count.budget is None or count.largest_batch is None or count.devices_needed is None:
        return
    budget = format_bytes(count.budget)
    yield heading(f"The largest batch that fits in {budget}, with the temporaries too")
    batches, needed = table("", *count.largest_batch), table("", *count.largest_batch)
    for use in USES:
        rows = [by_use[use] for by_use in count.largest_batch.values()]
        devices = (by_use[use] for by_use in count.devices_needed.values())
        batches.add_row(use, *map(figure_of, rows))
        if not all(rows):
            needed.add_row(use, *(f"{n:,}" if n else "too long" for n in devices))
    if any(by_use["training"] is None for by_use in count.devices_needed.values()):
        devices = (by_use["training_fused_recomputed"] for by_use in count.devices_needed.values())
        label = "  with --recompute --fused-attention"
        needed.add_row(label, *(f"{n:,}" if n else "too long" for n in devices))
    if any(any(by_use.values()) for by_use in count.largest_batch.values()):
        yield batches
    else:
        yield Text("There is none: not one row fits, for any use, in any dtype.")
    if needed.rows:
        yield heading(f"How many devices of {budget} it takes, with one row on each (an estimate)")
        yield needed
    if any(None in by_use.values() for by_use in count.devices_needed.values()):
        yield Text("Too long: one row and one layer's weights alone overfill a device.")
    written = "For the PyTorch model as written. " * (count.setup == Setup())
    yield Text(f"{written}The framework itself needs some more.")


def expectation(count: Figures, prefix: str = "") -> Iterator[RenderableType]:
    if count.expected is None:
        return
    difference = count.expected - count.parameters.total
    yield heading(f"{prefix}Why {count.expected:,}?")
    if difference == 0:
        yield Text("It matches: that is this model's total.")
        return
    gap = f"That is {abs(difference):,} {'more' if difference > 0 else 'fewer'} than this total."
    if not count.explanations:
        changes = "other biases, ties, norms or positions, " if count.config else ""
        yield Text(
            f"{gap} None of the conventions explains it, alone or together: {changes}counting "
            "what is no parameter, or leaving out the norms, the embeddings, the output layer, "
            "idle experts or towers. Check the vocabulary sizes."
        )
    for index, conventions in enumerate(count.explanations):
        yield Text("Or:" if index else f"{gap} It is exact for this model, but:")
        yield from (Text(f"  - {convention}") for convention in conventions)


TABLES = {
    "parameters": (_parts, _parameters, _stored),
    "shapes": (_shapes,),
    "flops": (_flops,),
    "memory": (_published, _memory),
}
