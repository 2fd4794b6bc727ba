"""`triptych bench`."""

from pathlib import Path
from typing import Annotated

import typer

from triptych.cli.options import MODEL_HELP, Device, Json, Overrides, Seed, emit
from triptych.system.config_files import parse_overrides
from triptych_specs.errors import InputError
from triptych_specs.presets import PRESETS

_AS_FOR_DIFF = "As for diff."


def bench(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Or your own, as FILE.py:NAME.")
    ] = "base",
    port: Annotated[
        str | None, typer.Argument(metavar="[PORT]", help="A second one, which must agree with it.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="The arrays that your own models take.")
    ] = None,
    text: Annotated[str | None, typer.Option(help="Or a text, which they get as ids.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="MODEL", help=_AS_FOR_DIFF)] = None,
    frameworks: Annotated[str | None, typer.Option(metavar="A,B", help=_AS_FOR_DIFF)] = None,
    outputs: Annotated[str | None, typer.Option(metavar="A,B=C", help=_AS_FOR_DIFF)] = None,
    pad_id: Annotated[int | None, typer.Option(metavar="ID", help=_AS_FOR_DIFF)] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE=A,B,C",
            help="Time each batch, length, width or config field, and name the crossovers. "
            "Repeatable.",
        ),
    ] = None,
    compare: Annotated[
        Path | None,
        typer.Option(
            metavar="RESULTS",
            help="Say what has changed since these results. If MODEL names results too, "
            "nothing is run.",
        ),
    ] = None,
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
    """Time a model in PyTorch, Flax and NumPy, or your own two, and say which is fastest."""
    from triptych import benchmarking
    from triptych.benchmarking.results import holds_results, make_folder
    from triptych.system import terminal
    from triptych.verify.user_models.crashes import in_a_command

    earlier = None if compare is None else benchmarking.load_results(compare)
    if out is not None:
        make_folder(out)
    items = [] if outputs is None else [item.strip().split("=", 1) for item in outputs.split(",")]
    if earlier and model not in PRESETS and holds_results(Path(model)):
        results = benchmarking.load_results(model)
    else:
        with in_a_command(), terminal.progress() as progress:
            results = benchmarking.bench(
                model,
                port,
                inputs,
                batch_size=batch_size,
                src_len=src_len,
                tgt_len=tgt_len,
                padded=padded,
                new_tokens=new_tokens,
                num_beams=num_beams,
                train=train,
                text=text,
                tokenizer=tokenizer,
                frameworks=None if frameworks is None else frameworks.replace(",", " ").split(),
                outputs={item[0]: item[-1] for item in items} or None,
                pad_id=pad_id,
                sweep=_parse_sweep(sweep or []),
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
    try:
        emit(results.compare(earlier) if earlier else results, as_json)
    finally:
        if out is not None:
            results.save(out)
    if not results.ok:
        raise typer.Exit(1)


def _parse_sweep(assignments: list[str]) -> dict[str, list[int]]:
    sweep: dict[str, list[int]] = {}
    for assignment in assignments:
        name, _, sizes = assignment.partition("=")
        try:
            sweep.setdefault(name.strip(), []).extend(map(int, sizes.split(",")))
        except ValueError:
            raise InputError(f"--sweep takes sizes as batch=1,8,32, not {assignment!r}") from None
    return sweep
