"""`triptych count`."""

from typing import Annotated

import typer

from triptych.cli.options import Json, Model, Overrides, emit
from triptych.system.config_files import parse_overrides
from triptych_specs.errors import InputError


def count(
    model: Model,
    batch_size: Annotated[int, typer.Option(help="For shapes, FLOPs and memory.")] = 1,
    src_len: Annotated[int | None, typer.Option(help="Source length. [default: 128]")] = None,
    tgt_len: Annotated[int | None, typer.Option(help="Target length. [default: 128]")] = None,
    expect: Annotated[
        str | None, typer.Option(metavar="N", help="Your own count: say why it differs.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Like 16GB: find the largest batch that fits."),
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
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Explain a model's parameters, shapes, FLOPs and memory."""
    from triptych import counting

    result = counting.count(
        model,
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
    emit(result, as_json)


def _whole_number(text: str) -> int:
    try:
        return int(text.replace(",", ""))
    except ValueError:
        raise InputError(f"--expect takes an exact count like 44,140,544, not {text!r}") from None
