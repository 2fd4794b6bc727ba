"""`triptych count`."""

from pathlib import Path
from typing import Annotated

import typer

from triptych.cli.options import MODEL_HELP, Json, Overrides, emit
from triptych.system.config_files import parse_overrides
from triptych_specs.errors import InputError


def count(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=MODEL_HELP)],
    batch_size: Annotated[int, typer.Option(help="For shapes, FLOPs and memory.")] = 1,
    src_len: Annotated[int | None, typer.Option(help="Source length. [default: 128]")] = None,
    tgt_len: Annotated[
        int | None, typer.Option("--tgt-len", "--context", help="Target length. [default: 128]")
    ] = None,
    expect: Annotated[
        str | None, typer.Option(metavar="N", help="Your own count: say why it differs.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Like 16GB: find the longest context and largest batch."),
    ] = None,
    mixed_precision: Annotated[
        bool, typer.Option("--mixed-precision", help="16-bit weights have a float32 master copy.")
    ] = False,
    fused_attention: Annotated[
        bool, typer.Option("--fused-attention", help="Attention keeps no matrix of scores.")
    ] = False,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Each layer keeps only its input.")
    ] = False,
    devices: Annotated[int, typer.Option(metavar="N", help="Shard the state over so many.")] = 1,
    only: Annotated[
        str | None, typer.Option(metavar="TABLE", help="parameters, shapes, flops or memory.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot memory against context, as .svg, .png or .pdf."),
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Explain a model's parameters, shapes, FLOPs and memory, or set several side by side."""
    from triptych import counting
    from triptych.system.atomic import replacing_file

    if plot and plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise InputError(f"--plot takes a file named .svg, .png or .pdf, not {str(plot)!r}")
    result = counting.count_all(
        models,
        batch_size=batch_size,
        src_len=src_len,
        tgt_len=tgt_len,
        expect=None if expect is None else _whole_number(expect),
        memory=memory,
        mixed_precision=mixed_precision,
        fused_attention=fused_attention,
        recompute=recompute,
        devices=devices,
        only=only,
        overrides=parse_overrides(overrides or []),
    )
    if result.counts:
        emit(result if len(models) > 1 else result.counts[0], as_json)
    if result.counts and plot:
        figure = result.plot()
        with replacing_file(plot) as new:
            figure.savefig(new, format=plot.suffix[1:].lower())
    if result.refused:
        named = (f"{name}: " * (len(models) > 1) + why for name, why in result.refused.items())
        raise InputError("; ".join(named))


def _whole_number(text: str) -> int:
    try:
        return int(text.replace(",", ""))
    except ValueError:
        raise InputError(f"--expect takes an exact count like 44,140,544, not {text!r}") from None
