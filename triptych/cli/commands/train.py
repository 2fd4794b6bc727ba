import shlex
from pathlib import Path
from typing import Annotated

import typer

from triptych.cli.options import MODEL_HELP, Json, emit
from triptych.system.terminal import printable, progress
from triptych_specs.errors import InputError


def train(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help=f"{MODEL_HELP} Its architecture alone is used."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The run's folder: runs/translator, or runs/language for a corpus."),
    ] = None,
    impl: Annotated[str, typer.Option(help="torch or flax.")] = "torch",
    corpus: Annotated[
        list[Path] | None,  # so that a second one does not silently replace the first
        typer.Option(help="One text to train a language model on: UTF-8, .gz, .bz2."),
    ] = None,
    start_from: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="Start from its weights and tokenizer."),
    ] = None,
    src: Annotated[Path | None, typer.Option(help="A sentence a line: UTF-8, .gz, .bz2.")] = None,
    tgt: Annotated[Path | None, typer.Option(help="Their translations, line by line.")] = None,
    val_src: Annotated[Path | None, typer.Option(help="Sentences to validate on.")] = None,
    val_tgt: Annotated[Path | None, typer.Option(help="Their translations.")] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="A TOML file, or toy, language, language-2017, multi30k, multi30k-2017 "
            "or finetune."
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a key of the recipe or the model. Repeatable.",
        ),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The step to train up to.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seed for everything random.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last checkpoint.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing run.")
    ] = False,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Flax: where process 0 listens.")
    ] = None,
    processes: Annotated[int, typer.Option(help="Flax: how many processes share the run.")] = 1,
    process_id: Annotated[int, typer.Option(help="Flax: which of them this is, from 0.")] = 0,
    as_json: Json = False,
) -> None:
    """Train or fine-tune a translator or a language model. With no files, learn a toy task."""
    from triptych import training
    from triptych.system.config_files import parse_overrides
    from triptych.training.process_settings import halve_the_cpu, reusing_memory
    from triptych.training.stopping import Terminated

    if corpus and len(corpus) > 1:
        raise InputError(f"--corpus takes one file, not {len(corpus)}: join them first")
    out = out or _usual_folder(has_corpus=bool(corpus), resume=resume and src is None)
    given = {
        key: value for key, value in {"steps": steps, "seed": seed}.items() if value is not None
    }
    try:
        with reusing_memory(), progress() as report:
            if processes == 1:
                halve_the_cpu(impl, device)
            result = training.train(
                out,
                corpus=corpus[0] if corpus else None,
                start_from=start_from,
                src=src,
                tgt=tgt,
                val_src=val_src,
                val_tgt=val_tgt,
                impl=impl,
                recipe=recipe,
                model=model,
                overrides=parse_overrides(overrides or []) | given,
                resume=resume,
                overwrite=overwrite,
                device=device,
                coordinator=coordinator,
                processes=processes,
                process_id=process_id,
                progress=report,
            )
    except (KeyboardInterrupt, Terminated) as stop:
        again = printable(shlex.join(["--resume", "--out", str(out)]))
        typer.echo(f"interrupted: {again} goes on from the last checkpoint", err=True)
        raise typer.Exit(143 if isinstance(stop, Terminated) else 130) from None
    if result is not None:
        emit(result, as_json)


def _usual_folder(has_corpus: bool, resume: bool) -> Path:
    language, translator = Path("runs/language"), Path("runs/translator")
    is_the_only_run = language.exists() and not translator.exists()
    return language if has_corpus or (resume and is_the_only_run) else translator
