"""`triptych report`."""

from typing import Annotated

import typer

from triptych.cli.compilations import keep_compilations
from triptych.cli.options import Device, Json, Model, Overrides, Seed, emit
from triptych.system.config_files import parse_overrides


def report(
    model: Model = "base",
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = "report.html",
    text: Annotated[
        list[str] | None, typer.Option(help="Text for a checkpoint. The maps show the first.")
    ] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="What the decoder reads. [default: the text]")
    ] = None,
    benchmarks: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Benchmark JSON to plot. Repeatable.")
    ] = None,
    training: Annotated[
        list[str] | None, typer.Option(metavar="RUN", help="A training run to plot. Repeatable.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32 or float64.")] = "float32",
    seed: Seed = 0,
    device: Device = "cpu",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write one page with the three sources side by side, and the proof that they agree."""
    keep_compilations()
    from triptych import page
    from triptych.system import terminal

    with terminal.progress() as progress:
        result = page.report(
            model,
            output,
            text=text or None,
            target=target or None,
            benchmarks=benchmarks or (),
            training=training or (),
            dtype=dtype,
            seed=seed,
            device=device,
            overrides=parse_overrides(overrides or []),
            progress=progress,
        )
    emit(result, as_json)
    if not result.ok:
        raise typer.Exit(1)
