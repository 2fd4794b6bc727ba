"""`triptych compare`."""

from typing import Annotated

import typer

from triptych.cli.compilations import keep_compilations
from triptych.cli.options import Device, Json, Model, Overrides, Seed, emit
from triptych.system.config_files import parse_overrides
from triptych_specs.errors import InputError


def compare(
    model: Model = "base",
    text: Annotated[
        list[str] | None, typer.Option(help="Text for a checkpoint. Repeat it for a batch.")
    ] = None,
    pair: Annotated[
        list[str] | None, typer.Option(help="The second sentence of each --text, for BERT.")
    ] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="What the decoder reads. [default: the text]")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32 or float64.")] = "float32",
    batch_size: Annotated[int | None, typer.Option(help="Of random tokens. [default: 3]")] = None,
    src_len: Annotated[int | None, typer.Option(help="Longest source. [default: 12]")] = None,
    tgt_len: Annotated[int | None, typer.Option(help="Longest target. [default: 9]")] = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Also compare the loss and every gradient.")
    ] = False,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Also compare N steps of Adam, in float64.")
    ] = None,
    learning_rate: Annotated[float, typer.Option(help="The peak rate of --steps.")] = 1e-3,
    seed: Seed = 0,
    device: Device = "cpu",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run one model in PyTorch, Flax and NumPy, and compare every step."""
    keep_compilations()
    from triptych.system import terminal
    from triptych.verify import compare as comparing

    if pair and len(pair) != len(text or []):
        raise InputError("give one --pair for each --text")
    with terminal.progress() as progress:
        result = comparing.compare(
            model,
            text=list(zip(text, pair, strict=True)) if text and pair else text or None,
            target=target or None,
            dtype=dtype,
            batch_size=batch_size,
            src_len=src_len,
            tgt_len=tgt_len,
            gradients=gradients,
            steps=steps,
            learning_rate=learning_rate,
            seed=seed,
            device=device,
            overrides=parse_overrides(overrides or []),
            progress=progress,
        )
    emit(result, as_json)
    if not result.ok:
        raise typer.Exit(1)
