"""A count as tables that fit 80 columns."""

import itertools
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.counting.count import Count
from triptych.output.terminal import format_bytes, format_scaled, heading, printable, table
from triptych_specs.counts import symbol_values
from triptych_specs.shapes import Shape, Step

_FLOPS = {
    "forward": "forward pass",
    "forward_projections": "  attention's four linear maps",
    "forward_attention": "  scores, and weights times values",
    "forward_feed_forward": "  feed-forward",
    "forward_output": "  output layer",
    "training_step": "training step",
    "decoding_step": "one cached decoding step, the last",
}
_USES = {
    "adam_state": "Adam state",
    "kv_cache": "KV cache",
    "activations": "activations kept for backward",
}
_LISTED_BY_NAME = 8


def render(count: Count) -> RenderableType:
    sections = (_parameters, _stored, _shapes, _flops, _memory, _largest_batch, _expectation)
    return Group(*(part for section in sections for part in section(count)))


def _parameters(count: Count) -> Iterator[RenderableType]:
    *rows, total = count.rows
    yield Text(f"{printable(count.name)}: {total.total:,} parameters", style="bold")
    yield Text(f"= {total.formula}")
    yield Text(", ".join(f"{name} = {n:,}" for name, n in symbol_values(count.config).items()))
    yield Text()
    parts = table("part, and its formula", "weights", "biases", "norms", "total")
    for section, members in itertools.groupby(count.rows, lambda row: row.section):
        if section != total.section:
            parts.add_row(Text(section, style="italic"))
        for row in members:
            label = Text(("  " if row in rows else "") + row.label)
            if row.total and row is not total:
                label.append(f"\n    {row.formula}", style="cyan not bold")
            figures = (f"{n:,}" if n else "-" for n in (row.weights, row.biases, row.norms))
            style = "" if row.kind == "item" else "bold"
            parts.add_row(label, *figures, f"{row.total:,}", style=style)
    yield parts
    yield from (Text(f"\n{note}") for note in count.notes)


def _stored(count: Count) -> Iterator[RenderableType]:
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


def _shapes(count: Count) -> Iterator[RenderableType]:
    lengths = {
        "encoder": f"source length {count.src_len}",
        "decoder": f"target length {count.tgt_len}",
    }
    sizes = ", ".join(lengths[stack] for stack in count.config.stacks)
    yield heading(f"Shapes at batch size {count.batch_size}, {sizes}")
    walk = table("step", "input", "weights", "output", left=4)
    current = None
    for step in count.shapes:
        layer, inside, name = step.name.partition(".layers.0.")
        if inside and layer != current:
            walk.add_row(Text(f"each {layer} layer", style="italic"))
            current = layer
        if not step.name.endswith(".layers.0"):
            label = f"  {name}" if inside else step.name
            walk.add_row(label, _shape(step.input), _weights(step), _shape(step.output))
    yield walk


def _weights(step: Step) -> str:
    def pair(shapes: dict[str, Shape]) -> str:
        return "+".join(map(_shape, shapes.values()))

    if step.name.endswith(".embedding"):
        tables = {name: shape for name, shape in step.weights.items() if "norm" not in name}
        norm = ["and a norm"] if len(tables) < len(step.weights) else []
        return "\n".join([*map(_shape, tables.values()), *norm])
    if step.weights_per_head:
        return f"{pair(step.weights)}\nhead: {pair(step.weights_per_head)}"
    return pair(step.weights)


def _shape(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"


def _flops(count: Count) -> Iterator[RenderableType]:
    yield heading("FLOPs of the matrix products (a multiply-add is 2)")
    flops = table("", "exactly", "about")
    for key, label in _FLOPS.items():
        if value := count.flops[key]:
            flops.add_row(label, f"{value:,}", format_scaled(value, "FLOP"))
    yield flops


def _memory(count: Count) -> Iterator[RenderableType]:
    yield heading("Memory (1 GB is 10⁹ bytes)")
    memory = table("", *count.memory)
    for use, size in count.memory["float32"].items():
        if size:
            sizes = (format_bytes(by_use[use]) for by_use in count.memory.values())
            memory.add_row(_USES.get(use, use), *sizes)
    yield memory


def _largest_batch(count: Count) -> Iterator[RenderableType]:
    if count.budget is None or count.largest_batch is None:
        return
    yield heading(f"The largest batch that fits in {format_bytes(count.budget)}, at these lengths")
    batches = table("", *count.largest_batch)
    for use in ("inference", "training"):
        rows = (by_use[use] for by_use in count.largest_batch.values())
        batches.add_row(use, *(f"{n:,}" if n else "none" for n in rows))
    yield batches
    yield Text("For the PyTorch model as written. The framework itself needs some more.")


def _expectation(count: Count) -> Iterator[RenderableType]:
    if count.expected is None:
        return
    difference = count.expected - count.parameters.total
    yield heading(f"Why {count.expected:,}?")
    if difference == 0:
        yield Text("It matches: that is this model's total.")
        return
    gap = f"That is {abs(difference):,} {'more' if difference > 0 else 'fewer'} than this total."
    if not count.explanations:
        yield Text(
            f"{gap} None of the conventions explains it, alone or together: biases, ties, final "
            "or embedding norms, learned positions, or leaving out the norms, the embeddings or "
            "the output layer. Check the vocabulary sizes."
        )
    for index, conventions in enumerate(count.explanations):
        yield Text("Or:" if index else f"{gap} It is exact for this model, but:")
        yield from (Text(f"  - {convention}") for convention in conventions)
