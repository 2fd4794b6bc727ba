"""Arguments and output that several commands have in common."""

from typing import Annotated, Any, Protocol

import typer

from triptych_specs.presets import PRESETS

MODEL_HELP = (
    f"A preset ({', '.join(PRESETS)}), a TOML or JSON config file, a checkpoint folder "
    "or a Hugging Face model id: owner/model[/subfolder][@revision]."
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config field. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Device = Annotated[str, typer.Option(help="cpu or cuda. NumPy always runs on the CPU.")]
Seed = Annotated[int, typer.Option(help="Seed for everything random.")]


class Result(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def emit(result: Result, as_json: bool) -> None:
    """Print a result on standard output."""
    from triptych.system.terminal import console, to_json

    if as_json:
        print(to_json(result.to_dict(), indent=2))
    else:
        console().print(result)
