"""The HTML of a report. Every value is escaped, unless this package made it as markup."""

import re
from dataclasses import dataclass, replace
from datetime import date
from importlib.metadata import version

import jinja2
from markupsafe import Markup, escape

from triptych.benchmarking import Results, plots, tables
from triptych.counting.rows import parameter_rows
from triptych.course.experiments import EXPERIMENTS, run_experiment
from triptych.models.running.backends import LABELS
from triptych.models.running.batches import Batch
from triptych.models.sources import Source
from triptych.page import budget, charts, grids, speed
from triptych.page.alignment import aliases_in
from triptych.page.concepts import CONCEPTS, concepts_of, holds
from triptych.page.diagram import Column
from triptych.page.equations import typeset
from triptych.page.evidence import Evidence, format_error, format_limit, largest_error
from triptych.page.runs import Run
from triptych.page.sizes import effects_of, parameters_of, shapes_of
from triptych.page.sources import Sources, notes_on
from triptych.system.display import to_html
from triptych.system.terminal import printable
from triptych.verify.compare import Comparison
from triptych.verify.compare.compare import sizes_of
from triptych_specs.counts import symbol_values
from triptych_specs.shapes import walk_shapes


@dataclass(frozen=True)
class Findings:
    """All that one run of `report` has to tell."""

    source: Source
    texts: list[str]  # empty for random tokens
    batch: Batch
    device: str
    comparison: Comparison
    attention: grids.Attention
    evidence: dict[str, Evidence]  # by concept

    @property
    def ok(self) -> bool:
        return self.comparison.ok and all(evidence.ok for evidence in self.evidence.values())


def render(findings: Findings, benchmarks: list[Results], runs: list[Run]) -> str:
    comparison, config = findings.comparison, findings.source.config
    labels = grids.label_tokens(findings.batch, findings.source.tokenizer)
    steps = walk_shapes(config, *sizes_of(findings.batch))
    template = environment().get_template("page.html")
    return template.render(
        findings=findings,
        comparison=comparison,
        config=config,
        concepts=concepts_of(config),
        sources=Sources(config),
        has=lambda condition: holds(condition, config),
        steps=steps,
        tolerance=comparison.tolerance,
        columns=[Column(config, stack, steps) for stack in config.stacks],
        parameter_rows=list(parameter_rows(config)),
        symbols=symbol_values(config),
        parameter_split=budget.parameter_split(config),
        flop_splits=budget.flop_splits(config),
        masks=grids.mask_grids(labels[config.stacks[-1]], config.has_decoder),
        attention=grids.attention_maps(findings.attention, labels),
        without_maps=grids.layers_without_maps(config),
        largest_error=largest_error(comparison),
        comparison_tables=replace(comparison, read_tokens=None),
        benchmarks=benchmarks,
        runs=runs,
        today=date.today(),
        versions={name: version(name) for name in ("triptych", "torch", "jax", "flax", "numpy")},
    )


def environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("triptych.page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        LABELS=LABELS,
        CONCEPTS=CONCEPTS,
        PARTS=budget.PARTS,
        LEVELS_PER_LOG=grids.LEVELS_PER_LOG,
        aliases_in=aliases_in,
        notes_on=notes_on,
        charts=charts,
        plots=plots,
        speed=speed,
        tables=tables,
        experiment_on=lambda concept: concept.name in EXPERIMENTS and run_experiment(concept.name),
        effects_of=effects_of,
        shapes_of=shapes_of,
        parameters_of=parameters_of,
    )
    environment.tests.update(true_of=holds)
    environment.filters.update(
        typeset=typeset,
        html=lambda renderable: Markup(to_html(renderable)),
        error=format_error,
        limit=format_limit,
        thousands="{:,}".format,
        prose=lambda text: _marked_up(text, r"`(.+?)`", r"<code>\1</code>"),
        formula=lambda text: _marked_up(text, r"_(\w+)", r"<sub>\1</sub>"),
    )
    return environment


def _marked_up(text: str, pattern: str, replacement: str) -> Markup:
    return Markup(re.sub(pattern, replacement, str(escape(text))))
