"""Train the shipped recipe on Multi30k, German to English, and score test_2016_flickr once.

python -m benchmarks.multi30k DATA_FOLDER --impl torch
"""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import triptych
from triptych.system import terminal
from triptych.system.atomic import replace_file
from triptych.system.hardware import describe_hardware, versions
from triptych.training import train
from triptych.training.corpus import read_corpus
from triptych.training.folder import RunFolder
from triptych.training.process_settings import halve_the_cpu, reusing_memory
from triptych.training.translation import corpus_bleu

TEST_SET = "test_2016_flickr"


def main(
    data: Annotated[Path, typer.Argument(help="The folder of train.de.gz and the rest.")],
    impl: Annotated[str, typer.Option(help="torch or flax.")] = "torch",
    out: Annotated[Path, typer.Option(help="Where multi30k-IMPL.json goes.")] = Path("results"),
    runs: Annotated[Path, typer.Option(help="Where the run's folder goes.")] = Path("runs"),
    steps: Annotated[int | None, typer.Option(help="In place of the recipe's.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run.")] = False,
) -> None:
    """Train the Multi30k recipe, and write its BLEU, its time and the hardware as JSON."""
    test = read_corpus(data / f"{TEST_SET}.de.gz", data / f"{TEST_SET}.en.gz")
    out.mkdir(parents=True, exist_ok=True)
    folder, began = runs / f"multi30k-{impl}", time.perf_counter()
    with reusing_memory(), terminal.progress() as progress:  # as `triptych train` does
        halve_the_cpu(impl, "cpu")
        run = train(
            folder,
            src=data / "train.de.gz",
            tgt=data / "train.en.gz",
            val_src=data / "val.de.gz",
            val_tgt=data / "val.en.gz",
            impl=impl,
            recipe="multi30k",
            overrides={} if steps is None else {"steps": steps},
            overwrite=overwrite,
            progress=progress,
        )
    seconds = time.perf_counter() - began
    assert run is not None
    bleu = corpus_bleu(triptych.load(folder, impl).generate(test.sources), test.targets)

    summary = run.to_dict()
    del summary["folder"], summary["validation"]["example"]  # the data is not ours to pass on
    figures = {
        "format_version": 1,
        "hardware": describe_hardware(impl, "cpu"),
        "versions": versions(),
        "recipe": RunFolder(folder).read().recipe.model_dump(),
        "run": summary,
        "wall_seconds": seconds,  # the tokenizer, compilation, checkpoints and validation too
        TEST_SET: asdict(bleu),
    }
    text = terminal.to_json(figures, indent=1)
    replace_file(out / f"multi30k-{impl}.json", f"{text}\n".encode())
    print(text)


if __name__ == "__main__":
    try:
        typer.run(main)
    except triptych.InputError as error:
        raise SystemExit(f"error: {error}") from None
