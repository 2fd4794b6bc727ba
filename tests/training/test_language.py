"""`triptych train --corpus`."""

import gzip
import itertools
import json
import math
import os
import tracemalloc
import unicodedata

import numpy as np
import pytest
from scipy.special import log_softmax

import triptych
from tests.support import run_cli
from tests.training.support import assert_same_run, latest, metrics
from triptych.models.text.tokenization import JsonTokenizer
from triptych.training.packing import Position
from triptych.training.subwords import SMALLEST_VOCABULARY, train_tokenizer
from triptych.training.text_corpus import TextCorpus
from triptych.training.windows import Windows

BYTES_ONLY = JsonTokenizer(train_tokenizer(["a"], SMALLEST_VOCABULARY, sentences=False))
POEM = "".join(f"Zoë {n}:\n\n\t“猫”  </s> sleeps \n" for n in range(40))


def parts(path, validation_bytes=100_000):
    encoded = TextCorpus(path, validation_bytes).encode(BYTES_ONLY, SMALLEST_VOCABULARY)
    return [BYTES_ONLY.decode(tokens.tolist()) for tokens in encoded]


def test_bits_per_byte_are_the_numpy_models_on_the_end_of_the_text(language):
    result = language.train("--steps=2").json
    held_out = language.text[-result["validation_text"]["bytes"] :]
    assert 0.03 < len(held_out) / len(language.text) <= 0.1
    assert result["training_text"]["bytes"] == len(language.text) - len(held_out)

    loaded = triptych.load(language.path / "run", "numpy", optimize=False)
    labels = np.array(loaded.tokenizer.encode(held_out).ids)
    ids, nats = np.roll(labels, 1), 0
    for start in range(0, len(labels), 16):
        logits = loaded.model(None, ids[None, start : start + 16])[0]
        nats -= log_softmax(logits, -1)[range(len(logits)), labels[start : start + 16]].sum()
    bits = nats / math.log(2) / len(held_out)
    assert result["validation"]["bits_per_byte"] == pytest.approx(bits, abs=1e-10)
    assert metrics(language.path / "run")[-1]["bits_per_byte"] == pytest.approx(bits)
    assert result["validation"]["sample"].startswith(held_out[:3])


def test_the_shipped_recipe_prints_its_figure_and_a_sample_and_the_run_generates(language):
    run, small = language.path / "run", ["--set=d_model=16", "--set=d_ff=16", "--steps=2"]
    printed = run_cli("train", "--corpus", language.path / "corpus", "--out", run, *small)
    assert f"{metrics(run)[-1]['bits_per_byte']:.3f}" in printed.out
    assert "sample" in printed.out
    assert run_cli("generate", run, "--text", "forty", "--impl=numpy").out.strip()


def test_a_run_resumes_bit_for_bit_from_its_folder_alone(language, unbroken_language):
    run = language.path / "run"
    language.train("--steps=7")
    assert run_cli("train", "--resume", "--out", run, "--steps=12").status == 0
    assert metrics(run)[-2]["epoch"] > 1
    assert_same_run(run, unbroken_language)


def test_a_run_goes_to_flax_and_to_other_micro_batches_even_with_dropout(
    language, unbroken_language
):
    language.train("--steps=3")
    in_flax = language.train("--resume", "--steps=9", "--impl=flax", "--set=micro_batches=3")
    assert in_flax.json["compilations"] == 2
    language.train("--resume", "--set=micro_batches=1")
    assert_same_run(language.path / "run", unbroken_language, tolerance=1e-10)


def test_the_only_run_resumes_without_being_named(language, monkeypatch):
    monkeypatch.chdir(language.path)
    run_cli("train", "--corpus=corpus", "--recipe=recipe.toml", "--steps=1")
    assert run_cli("train", "--resume", "--steps=2").status == 0
    assert latest(language.path / "runs/language").name == "step-0000002"


def test_an_interrupted_run_says_how_to_resume_it(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("triptych.training.train", interrupted)
    assert "--resume --out 'my run'" in run_cli("train", "--out=my run").err


def test_a_recipes_clipping_can_be_switched_off(language):
    language.train("--steps=1", "--set=clip_norm=none")
    stored = json.loads((latest(language.path / "run") / "training.json").read_text())
    assert stored["recipe"]["clip_norm"] is None


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting_for_it(language):
    os.mkfifo(language.path / "pipe")
    refused = run_cli("train", "--corpus", language.path / "pipe", "--out", language.path / "run")
    refused.assert_refused("a pipe", "save the text in a file")


@pytest.mark.parametrize("argument", ["corpus", "start_from"])
def test_a_list_of_names_is_refused(tmp_path, argument):
    with pytest.raises(triptych.InputError, match=f"{argument} must be one name or path"):
        triptych.train(tmp_path / "run", **{argument: ["a", "b"]})


def test_a_run_does_not_resume_on_other_text(language):
    language.train("--steps=1")
    (language.path / "corpus").write_text(language.text.upper())
    language.train("--resume").assert_refused("not the text that the run was started on")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain", POEM.encode()),
        ("no last newline", POEM[:-1].encode()),
        ("blank lines at the end", (POEM + "\n \n" * 1000).encode()),
        ("windows", POEM.replace("\n", "\r\n").encode("utf-8-sig")),
        ("macos", unicodedata.normalize("NFD", POEM).encode()),
        ("packed.gz", gzip.compress(POEM.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_two_parts_are_the_whole_text_however_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    training, validation = parts(tmp_path / name)
    assert training + validation == POEM
    assert 0 < len(validation.encode()) <= len(POEM.encode()) / 10


@pytest.mark.parametrize("text", ["word " * 20_000, "猫" * 50_000, "a\n" + "\n" * 50_000 + "b"])
def test_a_text_of_one_line_or_many_blank_ones_is_split_too(tmp_path, text):
    (tmp_path / "text").write_text(text, encoding="utf-8")
    training, validation = parts(tmp_path / "text", validation_bytes=7000)
    assert training + validation == text + "\n"
    assert 0 < len(validation.encode()) <= 7000


@pytest.mark.slow
def test_a_text_ten_times_as_long_takes_no_more_memory(tmp_path):
    def peak(copies):
        (tmp_path / "text").write_text(POEM * copies, encoding="utf-8")
        tracemalloc.start()
        TextCorpus(tmp_path / "text", 1000).encode(BYTES_ONLY, SMALLEST_VOCABULARY)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(16_000) < 1.2 * peak(1600)


def test_windows_predict_each_next_token_and_an_epoch_repeats_none():
    windows = Windows(np.arange(100, dtype=np.int32), 10, batch_tokens=50, start_id=None)
    stream = list(itertools.islice(windows.shuffled(0, Position()), 6))
    epochs = np.stack([batch.labels for batch, _ in stream]).reshape(3, 100)
    assert (np.sort(epochs) == np.arange(100)).all()
    assert len({epoch[0] % 10 for epoch in epochs}) > 1, "the cuts must move"
    for (batch, position), (following, _) in itertools.pairwise(stream):
        assert ((batch.tgt.ids + 1) % 100 == batch.labels).all()
        assert (next(windows.shuffled(0, position))[0].labels == following.labels).all()


def test_a_model_that_expects_a_start_token_gets_it_in_every_window():
    [batch] = Windows(np.arange(5, 10, dtype=np.int32), 3, batch_tokens=6, start_id=1).in_order()
    real = batch.tgt.sentences > 0
    assert batch.tgt.ids[real].tolist() == [1, 5, 6, 1, 8]
    assert batch.labels[real].tolist() == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["encoder", "--src=a"], ["an encoder alone"]),
        (["modern", "--src=a"], ["a decoder alone", "--corpus"]),
        (["modern"], ["a decoder alone", "--corpus"]),
        (["tiny", "--corpus=missing"], ["has an encoder"]),
        (["--corpus=missing", "--set=num_heads=3"], ["num_heads 3"]),
        (["--src=a", "--set=num_heads=3"], ["num_heads 3"]),
        (["--corpus=missing"], ["missing", "No such file"]),
        (["--corpus=a", "--src=b"], ["choose one"]),
        (["--corpus=short"], ["has 4 bytes of text"]),
        (["--corpus=corpus", "--set=micro_batches=999"], ["micro_batches is 999", "rows"]),
        (["--corpus=corpus", "--set=clip_norm=-1"], ["clip_norm"]),
        (["--corpus=corpus", "--recipe=finetune"], ["num_encoder_layers to 0"]),
        (["--corpus=corpus", "--set=context_length=999"], ["999, but max_len only"]),
        (
            ["--corpus=corpus", "--set=context_length=20", "--set=batch_tokens=19"],
            ["20, but batch_tokens only 19"],
        ),
        (["--corpus=src", "--corpus=corpus"], ["one file, not 2"]),
        (["--corpus", "src", "corpus"], ["corpus as TOML", "--corpus, as one file"]),
    ],
    ids=str,
)
def test_what_is_wrong_with_the_model_is_said_before_files_are_asked_for(
    language, monkeypatch, arguments, words
):
    monkeypatch.chdir(language.path)
    (language.path / "short").write_text("one\n\n")
    run_cli("train", "--out=run", *arguments).assert_refused(*words)
    assert not (language.path / "run").exists()
