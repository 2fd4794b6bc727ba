"""`triptych generate`."""

import json
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from triptych.cli.compilations import keep_compilations
from triptych.cli.options import Device, Json, Model, Overrides
from triptych.system.config_files import parse_overrides
from triptych_specs.errors import InputError, require_at_least

if TYPE_CHECKING:
    from triptych.models.generation.lines import Generated, Lines
    from triptych.models.load import LoadedModel


def generate(
    model: Model,
    text: Annotated[list[str] | None, typer.Option(help="One input. Repeatable.")] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", help="A file with an input per line. [default: standard input]"),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Each input is a user's message in the chat template.")
    ] = False,
    impl: Annotated[str, typer.Option(help="torch, flax, numpy, or all side by side.")] = "torch",
    num_beams: Annotated[int | None, typer.Option(help="1 is greedy search.")] = None,
    min_new_tokens: Annotated[int | None, typer.Option(help="Do not end before this.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="End here at the latest.")] = None,
    length_penalty: Annotated[float | None, typer.Option(help="Higher favours length.")] = None,
    no_repeat_ngram_size: Annotated[int | None, typer.Option(help="0 allows repeats.")] = None,
    sample: Annotated[
        bool | None, typer.Option("--sample/--no-sample", help="The next three imply --sample.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Divides the logits.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from the k likeliest.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seed for sampling. [default: 0]")] = None,
    setting: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Any other setting, in JSON or none. Repeatable."),
    ] = None,
    batch_size: Annotated[int, typer.Option(help="The most inputs to run together.")] = 32,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut over-long inputs.")] = False,
    dtype: Annotated[str | None, typer.Option(help="float32, float64 or bfloat16.")] = None,
    optimize: Annotated[
        bool, typer.Option(help="--no-optimize runs the model as it is written, which is slower.")
    ] = True,
    device: Device = "cpu",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Generate text, with the checkpoint's own settings unless you override them."""
    keep_compilations()
    from triptych.models.generation.all_implementations import stream_side_by_side
    from triptych.models.generation.lines import Lines
    from triptych.models.load import load_source
    from triptych.models.running.backends import IMPLEMENTATIONS, device_for, get_backend
    from triptych.models.sources import resolve
    from triptych.system.textfiles import decode_lines, read_lines

    if text and input_file:
        raise InputError("give --text or --input, not both")
    require_at_least(1, batch_size=batch_size)
    if impl == "all":
        backends = [get_backend(name, device_for(name, device)) for name in IMPLEMENTATIONS]
    else:
        backends = [get_backend(impl, device)]
    settings: dict[str, Any] = {
        "num_beams": num_beams,
        "min_new_tokens": min_new_tokens,
        "max_new_tokens": max_new_tokens,
        "length_penalty": length_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
        "do_sample": sample,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
    } | _parse_settings(setting or [])
    changes = parse_overrides(overrides or [])
    source = resolve(model, changes, need_weights=False)
    if source.tokenizer is None:
        raise InputError(f"{model} has no tokenizer: generate needs a checkpoint that has one")
    lines = Lines(source.config, source.settings().overridden(**settings), source.tokenizer)

    total, is_typed = None, False
    texts: Iterable[str]
    if text:
        texts, total = text, _check_all(lines, text, truncate, chat)
    elif input_file and str(input_file) != "-":
        texts = read_lines(input_file)
        if not input_file.exists() or input_file.is_file():  # a pipe can be read only once
            total = _check_all(lines, read_lines(input_file), truncate, chat)
    else:
        texts = decode_lines(sys.stdin.buffer, "standard input")
        is_typed = sys.stdin.isatty()
        batch_size = 1 if is_typed else batch_size  # answer each line as it is typed

    if not source.has_weights:  # now that the input is known to be good, download them
        source = resolve(model, changes)
    options = {"batch_size": batch_size, "truncate": truncate, "chat": chat, **settings}
    models = {backend.name: load_source(source, backend, dtype, optimize) for backend in backends}
    if (total == 1 or is_typed) and len(models) == 1 and not as_json:
        _print_as_generated(models[backends[0].name], texts, options)
        return
    streams = {name: partial(loaded.stream, **options) for name, loaded in models.items()}
    results = stream_side_by_side(streams, texts)
    if not _print_all(results, total, as_json):
        raise typer.Exit(1)


def _parse_settings(assignments: list[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        try:
            settings[key.strip()] = json.loads(value.lower().replace("none", "null"))
        except ValueError:
            raise InputError(
                f"--setting takes key=value, with a value in JSON or none, not {assignment!r}"
            ) from None
    return settings


def _check_all(lines: "Lines", texts: Iterable[str], truncate: bool, chat: bool) -> int:
    """Refuse a bad line before any work is done. Returns the number of lines."""
    return sum(1 for _ in lines.read(texts, truncate, chat))


def _print_as_generated(
    loaded: "LoadedModel", texts: Iterable[str], options: dict[str, Any]
) -> None:
    from triptych.system.growing_text import GrowingText

    shown = GrowingText(sys.stdout)
    for number, result in enumerate(loaded.stream(texts, on_text=shown.grow, **options), start=1):
        shown.finish(result.text)
        _note_a_cut(number, result)


def _note_a_cut(number: int, result: "Generated") -> None:
    if result.truncated:
        print(f"line {number} was too long, and has been cut", file=sys.stderr)


def _print_all(results: Iterator[dict[str, "Generated"]], total: int | None, as_json: bool) -> bool:
    """Print each line's results as they come. Returns whether the implementations all agreed."""
    from triptych.system.terminal import ProgressBar

    agreed = True
    with ProgressBar(total) as bar:
        for number, by_impl in enumerate(results, start=1):
            first = next(iter(by_impl.values()))
            same = all(result.tokens == first.tokens for result in by_impl.values())
            agreed &= same
            with bar.advancing():
                _note_a_cut(number, first)
                _print_line(number, by_impl, same, as_json)
    return agreed


def _print_line(number: int, by_impl: dict[str, "Generated"], same: bool, as_json: bool) -> None:
    from dataclasses import asdict

    from triptych.models.running.backends import LABELS
    from triptych.system.terminal import console, printable, table, to_json

    first = next(iter(by_impl.values()))
    if as_json:
        each = {name: asdict(result) for name, result in by_impl.items()}
        extra = {"ok": same, "implementations": each} if len(by_impl) > 1 else {}
        print(to_json(asdict(first) | extra), flush=True)
    elif len(by_impl) == 1:
        print(printable(first.text), flush=True)
    else:
        columns = table(*(LABELS[name] for name in by_impl), left=len(by_impl))
        columns.add_row(*(printable(result.text) for result in by_impl.values()))
        verdict = "the same tokens in all three" if same else "THE TOKENS DIFFER"
        console().print(columns, f"line {number}: {verdict}\n", sep="")
