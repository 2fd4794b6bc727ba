"""The HTML of a report. Every value is escaped, unless this package made it as markup."""

import re
from dataclasses import replace
from datetime import date
from importlib.metadata import version

import jinja2
from markupsafe import Markup, escape

from triptych.benchmarking import plots, tables
from triptych.counting.rows import parameter_rows
from triptych.course.experiments import EXPERIMENTS, run_experiment
from triptych.models.running.backends import LABELS
from triptych.models.running.batches import Batch
from triptych.page import budget, charts, grids, sizes, speed
from triptych.page.alignment import aliases_in
from triptych.page.concepts import CONCEPTS, concepts_of, holds
from triptych.page.diagram import Column
from triptych.page.equations import typeset
from triptych.page.evidence import format_error, format_limit, largest_error
from triptych.page.sources import Sources, notes_on
from triptych.system.display import to_html
from triptych.system.terminal import printable
from triptych.verify.compare import Comparison
from triptych.verify.compare.compare import sizes_of
from triptych_specs.counts import symbol_values
from triptych_specs.shapes import walk_shapes


def render(comparison: Comparison, batch: Batch, **measured: object) -> str:
    config = comparison.config
    steps = walk_shapes(config, *sizes_of(batch))
    template = environment().get_template("page.html")
    return template.render(
        **measured,
        comparison=comparison,
        config=config,
        concepts=concepts_of(config),
        sources=Sources(config),
        has=lambda condition: holds(condition, config),
        steps=steps,
        columns=[Column(config, stack, steps) for stack in config.stacks],
        parameter_rows=list(parameter_rows(config)),
        symbols=symbol_values(config),
        largest_error=largest_error(comparison),
        comparison_tables=replace(comparison, read_tokens=None),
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
        budget=budget,
        grids=grids,
        sizes=sizes,
        aliases_in=aliases_in,
        notes_on=notes_on,
        charts=charts,
        plots=plots,
        speed=speed,
        tables=tables,
        experiment_on=lambda concept: concept.name in EXPERIMENTS and run_experiment(concept.name),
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
