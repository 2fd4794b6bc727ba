"""The page's charts. matplotlib draws them, as SVG that takes its ink from the page's theme."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from markupsafe import Markup

from triptych.benchmarking.plots import COLOURS
from triptych.models.running.backends import LABELS
from triptych.page.evidence import format_error, format_limit
from triptych.page.runs import Run, thinned
from triptych.system.plotting import LINE_COLOURS, new_figure
from triptych.system.terminal import printable
from triptych.verify.compare import Comparison
from triptych.verify.diff.lines.depth import Depth

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHORT_NAMES = {"embedding": "e", "output": "out", "encoder": "n", "decoder": "n"}
_MOST_TICKS = 16
_NOTE = "note:"  # starts the id of a dot, and is followed by what pointing at it shows


def chart(
    draw: Callable[..., None], subject: object, width: float, height: float, panels: int = 1
) -> Markup:
    """What `draw(axes, subject)` draws, in inches."""
    file = io.StringIO()
    with new_figure(width, height) as figure, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        draw(figure.subplots(1, panels), subject)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    svg = ElementTree.fromstring(file.getvalue())
    for element in list(svg.iter()):
        # HTML has no namespaces. The one style sheet would apply to the whole page.
        element.tag = element.tag.partition("}")[2]
        element.attrib = {
            key.rpartition("}")[2]: value.replace("#000000", "currentColor")
            for key, value in element.attrib.items()
        }
        if element.tag == "style":
            element.tag, element.text = "g", None
        if element.tag == "g" and (name := element.attrib.pop("id", "")).startswith(_NOTE):
            ElementTree.SubElement(element, "title").text = name.removeprefix(_NOTE)
    svg.attrib = {"class": "chart", "viewBox": svg.attrib["viewBox"], "style": f"--in:{width}"}
    return Markup(ElementTree.tostring(svg, "unicode", short_empty_elements=False))


def draw_errors(axes: "Axes", comparison: Comparison) -> None:
    """The largest error in each embedding and layer, and at the output."""
    config, rows = comparison.config, comparison.errors_by_layer()
    depths = [name for name in rows if " " not in name]  # without the tuned path and the cache
    worst = {impl: [rows[name][impl] for name in depths] for impl in comparison.implementations}
    limits = [comparison.tolerance.at(name) for name in depths]
    low, high = _set_decades(axes, [*limits, *(x for errors in worst.values() for x in errors)])
    for impl, errors in worst.items():
        points = [(place, min(max(error, low), high)) for place, error in enumerate(errors)]
        named = zip(depths, errors, strict=True)
        notes = [f"{LABELS[impl]}, {name}: {format_error(error)}" for name, error in named]
        _draw_line(axes, LABELS[impl], COLOURS[impl], points, notes)
    edges = [place - 0.5 for place in range(len(depths) + 1)]
    axes.stairs(limits, edges, baseline=None, color="black", linestyle=":", label="tolerance")

    for stack in config.stacks:
        inside = [place for place, name in enumerate(depths) if name.startswith(stack)]
        axes.axvspan(inside[0] - 0.45, inside[-1] + 0.45, color="grey", alpha=0.08, linewidth=0)
        middle = (inside[0] + inside[-1]) / 2
        axes.text(middle, 0.94, stack, ha="center", transform=axes.get_xaxis_transform())
    names = [name.rpartition(".")[2] for name in depths]
    ticks = range(len(names))[:: -math.ceil(len(names) / _MOST_TICKS)]
    axes.set_xticks(ticks, [_SHORT_NAMES.get(names[tick], names[tick]) for tick in ticks])
    across = f"embedding (e), layer, {'final norm (n), ' * config.final_norm}output"
    axes.set(xlim=(edges[0], edges[-1]), xlabel=across, ylabel="relative error")
    _add_legend(axes, columns=4)


def draw_depth(axes: "Axes", depth: Sequence[Depth]) -> None:
    """The error of a diff, beside the band that rounding explains."""
    low, high = _set_decades(axes, [x for point in depth for x in (point.error, point.rounding)])
    points = [(place, min(max(point.error, low), high)) for place, point in enumerate(depth)]
    notes = [f"{printable(point.place)}: {format_error(point.error)}" for point in depth]
    _draw_line(axes, "error", COLOURS["torch"], points, notes)
    edges, band = [place - 0.5 for place in range(len(depth) + 1)], [x.rounding for x in depth]
    axes.stairs(band, edges, baseline=low, fill=True, color="grey", alpha=0.25, label="rounding")
    ticks = range(len(depth))[:: math.ceil(len(depth) / _MOST_TICKS)]
    # From the layer's number on, since that is what tells the depth.
    names = [re.sub(r"^\D*\.(?=\d)", "", printable(depth[tick].place))[:28] for tick in ticks]
    axes.set_xticks(ticks, names, rotation=35, ha="right", fontsize=7, parse_math=False)
    axes.set(xlim=(edges[0], edges[-1]), ylabel="relative error")
    _add_legend(axes, columns=2)


def draw_losses(axes: "Axes", runs: Sequence[Run]) -> None:
    for index, run in enumerate(runs):
        steps, losses = zip(*thinned(run.points("loss")), strict=True)
        axes.plot(steps, losses, color=_colour(index), alpha=0.5, label=printable(run.label))
    _draw_validations(axes, runs, "validation_loss", ", validation")
    axes.set_ylabel("loss")


def draw_bleu(axes: "Axes", runs: Sequence[Run]) -> None:
    _draw_validations(axes, runs, "bleu", "")
    axes.set_ylabel("BLEU")


def _draw_validations(axes: "Axes", runs: Sequence[Run], figure: str, suffix: str) -> None:
    for index, run in enumerate(runs):
        if points := run.points(figure):
            label, points = printable(run.label) + suffix, thinned(points)
            notes = [f"{label}, step {step:,.0f}: {value:.4g}" for step, value in points]
            _draw_line(axes, label, _colour(index), points, notes)
    axes.set(xlabel="step", xlim=0, ylim=(0, 1.05 * axes.get_ylim()[1]))
    _add_legend(axes, columns=1)


def _draw_line(
    axes: "Axes", label: str, colour: str, points: Sequence[tuple[float, float]], notes: list[str]
) -> None:
    axes.plot(*zip(*points, strict=True), color=colour, label=label)
    for point, note in zip(points, notes, strict=True):
        axes.plot(*point, "o", color=colour, markersize=5, clip_on=False, gid=_NOTE + note)


def _set_decades(axes: "Axes", errors: list[float]) -> tuple[float, float]:
    """A log scale has no place for zero or infinity, so each gets an end. Returns the ends."""
    powers = [math.log10(error) for error in errors if 0 < error < math.inf]
    low = math.floor(min(powers)) - (0 in errors)
    high = math.floor(max(powers)) + 1 + (math.inf in errors)
    ticks = {n: format_limit(10.0**n) for n in range(low, high + 1, math.ceil((high - low) / 8))}
    ticks |= {n: label for n, end, label in ((low, 0, "0"), (high, math.inf, "∞")) if end in errors}
    axes.set(yscale="log", ylim=(10.0**low, 10.0**high))
    axes.set_yticks([10.0**n for n in ticks], ticks.values())
    axes.minorticks_off()
    return 10.0**low, 10.0**high


def _add_legend(axes: "Axes", columns: int) -> None:
    """Left to itself, matplotlib would leave out a run whose name starts with an underscore."""
    labels = {x: str(x.get_label()) for x in [*axes.lines, *axes.patches]}
    named = [x for x, label in labels.items() if label and not label.startswith("_child")]
    axes.grid(axis="y", color="grey", alpha=0.2)
    axes.figure.legend(handles=named, loc="outside upper left", ncols=columns)


def _colour(index: int) -> str:
    return LINE_COLOURS[index % len(LINE_COLOURS)]
