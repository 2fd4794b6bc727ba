"""`triptych diff`."""

from pathlib import Path
from typing import Annotated

import typer

from triptych.cli.options import Json, emit

_SIDE = "A MODEL, FILE.py:NAME for a model or a function, a capture, or dumped tensors."


def diff(
    original: Annotated[str, typer.Argument(metavar="ORIGINAL", help=_SIDE)],
    port: Annotated[str, typer.Argument(metavar="PORT", help="The same kinds.")],
    text: Annotated[str | None, typer.Option(help="Text, which both sides get as ids.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Arrays, as np.savez writes them.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Whose tokenizer reads --text, if no side is a MODEL."),
    ] = None,
    frameworks: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Each side's arrays: torch, jax, numpy or mlx; or transformers.",
        ),
    ] = None,
    outputs: Annotated[
        str | None,
        typer.Option(
            metavar="A,B=C",
            help="Compare only these. B=C pairs the original's B with the port's C.",
        ),
    ] = None,
    pad_id: Annotated[
        int | None, typer.Option(metavar="ID", help="Leave out the tokens that have this id.")
    ] = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="The port's cached step, to check it too."),
    ] = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Also compare the backward pass.")
    ] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write a page (.html) or Markdown (.md)."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run any two models on the same input, and find the line where they part.

    Without inputs, a language model is tried on short, long, batched and padded ids.
    """
    import triptych
    from triptych.system.terminal import progress
    from triptych.verify.diff.command_inputs import command_inputs, is_code
    from triptych.verify.user_models.crashes import in_a_command
    from triptych.verify.user_models.importing import imported

    names = [original, port]
    given = command_inputs(names, text, inputs, tokenizer)
    kinds = None if frameworks is None else frameworks.replace(",", " ").split()
    items = [] if outputs is None else [item.strip().split("=", 1) for item in outputs.split(",")]
    chosen = {item[0]: item[-1] for item in items} or None
    if report:
        from triptych.page.difference import check_diff_output

        check_diff_output(report)
    code = [*filter(is_code, names), *filter(None, [step])]
    with in_a_command(), imported(*code) as found, progress() as show:
        mine, theirs = (found.pop(0) if is_code(name) else name for name in names)
        result = triptych.diff(
            mine,
            theirs,
            given,
            frameworks=kinds,
            outputs=chosen,
            padding=pad_id,
            step=found[0] if step else None,
            gradients=gradients,
            progress=show,
        )
    if report:
        triptych.report_diff(
            result, report, title=f"{Path(port).name} against {Path(original).name}"
        )
    emit(result, as_json)
    raise typer.Exit(0 if result.ok else 1)
