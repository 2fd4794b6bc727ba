from contextlib import ExitStack
from typing import Annotated

import typer

from triptych.cli.options import MODEL_HELP, Json, Overrides, Seed, emit
from triptych_specs.errors import InputError


def check(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py:NAME",
            help="A model, something that builds one when called with no arguments, or a "
            "function of (config, weights, src, tgt).",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "--like",
            metavar="MODEL",
            help=f"What it is meant to be; for a function, tiny by default. {MODEL_HELP}",
        ),
    ] = None,
    call: Annotated[
        str | None,
        typer.Option(metavar="[FILE.py:]NAME", help="Runs a model, as NAME(model, src, tgt)."),
    ] = None,
    overrides: Overrides = None,
    seed: Seed = 0,
    details: Annotated[
        bool, typer.Option("--details", help="Also print the config, the pairing and the counts.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Find out whether your own Transformer is right, and if it is not, why."""
    from triptych.models.sources import resolve
    from triptych.system.config_files import parse_overrides
    from triptych.system.terminal import console, progress
    from triptych.verify.check import check_module
    from triptych.verify.check.functions import check_source
    from triptych.verify.user_models.crashes import in_a_command
    from triptych.verify.user_models.importing import imported, model_from

    fields, targets = parse_overrides(overrides or []), [target]
    if call:
        targets.append(call if ":" in call else f"{target.rpartition(':')[0]}:{call}")
    with ExitStack() as stack:
        stack.enter_context(in_a_command())
        found, *calls = stack.enter_context(imported(*targets))
        report = stack.enter_context(progress())
        if (module := model_from(found, target)) is not None:
            if reserved := fields.keys() & {"model", "call", "like", "pairing", "seed", "progress"}:
                raise InputError(f"unknown key {min(reserved)!r}")
            result = check_module(module, *calls, like=model, seed=seed, progress=report, **fields)
        elif call:
            raise InputError(f"--call is for a model, but {target} is a function")
        else:
            source = resolve("tiny" if model is None else model, fields, need_weights=False)
            result = check_source(found, source, seed, report)
    emit(result, as_json)
    if details and not as_json:
        console().print("", result.details, sep="\n")
    raise typer.Exit(0 if result.ok else 1)
