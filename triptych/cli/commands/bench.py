"""`triptych bench`."""

from pathlib import Path
from typing import Annotated

import typer

from triptych.cli.options import Device, Json, Model, Overrides, Seed, emit
from triptych.system.config_files import parse_overrides


def bench(
    model: Model = "base",
    batch_size: Annotated[int, typer.Option(help="Rows of random tokens.")] = 8,
    src_len: Annotated[int | None, typer.Option(help="Source length. [default: 32]")] = None,
    tgt_len: Annotated[int | None, typer.Option(help="Target length. [default: 32]")] = None,
    padded: Annotated[
        bool, typer.Option("--padded", help="Let the rows shrink to half of the length.")
    ] = False,
    new_tokens: Annotated[
        int | None, typer.Option(help="Time generating this many tokens, not a forward pass.")
    ] = None,
    num_beams: Annotated[int, typer.Option(help="Beams to search with, for --new-tokens.")] = 1,
    train: Annotated[
        bool, typer.Option("--train", help="Time a training step, beside nn.Transformer.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Time only these, joined by commas: a library (torch, flax, numpy), "
            "a kind (written, compiled, tuned) or both (flax-tuned).",
        ),
    ] = None,
    bfloat16: Annotated[
        bool, typer.Option("--bfloat16", help="Add PyTorch and Flax in bfloat16.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Add a profile, and the machine's limit.")
    ] = False,
    threads: Annotated[int | None, typer.Option(help="Cores to use. [default: all]")] = None,
    device: Device = "cpu",
    rounds: Annotated[int, typer.Option(help="Turns that each contestant takes.")] = 5,
    time_limit: Annotated[float, typer.Option(help="Seconds allowed to each contestant.")] = 600,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Write bench.json, .md and .svg here. Earlier ones are kept."
        ),
    ] = None,
    seed: Seed = 0,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Time one model in PyTorch, Flax and NumPy, and say which is fastest.

    Each runs as written and as tuned, and PyTorch's forward pass also under torch.compile.
    """
    from triptych import benchmarking
    from triptych.benchmarking.results import make_folder
    from triptych.system import terminal

    if out is not None:
        make_folder(out)
    with terminal.progress() as progress:
        results = benchmarking.bench(
            model,
            batch_size=batch_size,
            src_len=src_len,
            tgt_len=tgt_len,
            padded=padded,
            new_tokens=new_tokens,
            num_beams=num_beams,
            train=train,
            only=only,
            bfloat16=bfloat16,
            profile=profile,
            threads=threads,
            device=device,
            rounds=rounds,
            time_limit=time_limit,
            overrides=parse_overrides(overrides or []),
            seed=seed,
            progress=progress,
        )
    emit(results, as_json)
    if out is not None:
        results.save(out)
    if not results.ok:
        raise typer.Exit(1)
