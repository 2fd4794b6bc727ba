"""`triptych train --from`, against a plain loop over transformers' own model."""

import shutil

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import triptych
from tests.support import run_cli
from tests.tiny_checkpoints import TEXTS, load_reference
from tests.tiny_families import VOCABULARY, save_case
from tests.training.support import assert_same_run, latest, losses, metrics
from triptych.training.trainers.in_torch import TorchTrainer

SETTINGS = {"steps": 10, "warmup_steps": 2, "dropout": 0.0}


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").write_text("\n".join(TEXTS * 10))
    return tmp_path / "corpus"


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "src").write_text("\n".join(TEXTS))
    (tmp_path / "tgt").write_text("\n".join(["Zwei Hunde spielen.", *TEXTS[:2]]))
    return {name: tmp_path / name[-3:] for name in ("src", "tgt", "val_src", "val_tgt")}


def plain_losses(model, run, loss_of_each_step):
    """The finetune recipe's steps, as anyone would write them."""
    optimizer, found = torch.optim.Adam(model.parameters()), []
    rates = [line["learning_rate"] for line in metrics(run) if "loss" in line]
    for rate, compute_loss in zip(rates, loss_of_each_step, strict=True):
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        found.append(loss.item())
    return found


def fine_tune_three_ways(name, corpus, folder, monkeypatch, overrides):
    """The losses in PyTorch, in Flax and in transformers."""
    batches, step, found = [], TorchTrainer.step, []
    monkeypatch.setattr(
        TorchTrainer, "step", lambda self, *given: batches.append(given[0]) or step(self, *given)
    )
    for impl in ("torch", "flax"):
        options = {"impl": impl, "overrides": SETTINGS | overrides, "overwrite": True}
        triptych.train(folder, corpus=corpus, start_from=name, **options)
        found.append(losses(folder))

    model, tokenizer = load_reference(name, dtype=torch.float32)
    assert tokenizer.decode(batches[0].labels[0]) in (corpus.read_text() + "\n") * 2

    def loss(batch):
        logits = model(torch.tensor(batch.tgt.ids).long()).logits
        return F.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.labels).long().flatten())

    return *found, plain_losses(model, folder, [lambda b=b: loss(b) for b in batches])


def test_a_language_model_is_fine_tuned_as_transformers_would(
    checkpoints, corpus, tmp_path, monkeypatch
):
    overrides = {"context_length": 12, "batch_tokens": 36, "learning_rate": 1e-2}
    in_torch, in_flax, expected = fine_tune_three_ways(
        checkpoints["gpt2"], corpus, tmp_path / "run", monkeypatch, overrides
    )
    assert expected[-1] < expected[0] - 0.5
    assert in_torch == pytest.approx(expected, abs=1e-4)
    assert in_flax == pytest.approx(expected, abs=1e-4)


@pytest.mark.pretrained
def test_smollm2_is_fine_tuned_as_transformers_would(corpus, tmp_path, monkeypatch):
    overrides = {"context_length": 16, "batch_tokens": 32}
    in_torch, in_flax, expected = fine_tune_three_ways(
        "HuggingFaceTB/SmolLM2-135M-Instruct", corpus, tmp_path / "run", monkeypatch, overrides
    )
    assert expected[-1] < expected[0] - 0.5
    assert in_torch == pytest.approx(expected, abs=1e-4)
    assert in_flax == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["bart", "marian"])
def test_a_translator_is_fine_tuned_as_transformers_would(checkpoints, pairs, tmp_path, family):
    """One batch holds all the pairs."""
    overrides = SETTINGS | {"steps": 3, "learning_rate": 1e-2}
    triptych.train(tmp_path / "run", start_from=checkpoints[family], overrides=overrides, **pairs)
    model, tokenizer = load_reference(checkpoints[family], dtype=torch.float32)
    sources, targets = (pairs[side].read_text().split("\n") for side in ("src", "tgt"))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    for stack in (model.model.encoder, model.model.decoder):
        stack.embed_positions.requires_grad_(family == "bart")  # loading thaws Marian's sinusoids
    if triptych.load_config(checkpoints[family]).output_bias:  # a buffer there, and a weight here
        model.final_logits_bias = torch.nn.Parameter(model.final_logits_bias)
    for table in model.modules():
        if isinstance(table, torch.nn.Embedding):
            table.padding_idx = None  # Marian starts with its pad token, whose row we do train
    expected = plain_losses(model, tmp_path / "run", [lambda: model(**batch).loss] * 3)
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)


def save_tokenizer(folder, template):
    """Whole words, with the special tokens of `template` around each text."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=VOCABULARY, special_tokens=[*specials.values()], show_progress=False
    )
    words.train_from_iterator(TEXTS, trainer)
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("</s>", 1), ("<s>", 2)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **specials).save_pretrained(folder)


@pytest.mark.parametrize(("case", "template"), [("gemma2", "<s> $A"), ("t5-v1.1", "$A </s>")])
def test_an_export_holds_what_was_trained(corpus, pairs, tmp_path, case, template):
    """Gemma stores each gain less 1, and the first checkpoint's gains are kept beside the run."""
    start, run, out = (tmp_path / name for name in ("start", "run", "out"))
    has_encoder = save_case(case, start).config.is_encoder_decoder
    save_tokenizer(start, template)
    overrides = {"steps": 2, "learning_rate": 0.1, "batch_tokens": 32}
    files = pairs if has_encoder else {"corpus": corpus}
    triptych.train(run, start_from=start, overrides=overrides, **files)
    triptych.export(run, out)

    before, after = (load_file(folder / "model.safetensors") for folder in (start, out))
    assert before.keys() == after.keys()
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    model, tokenizer = load_reference(out, attn_implementation="eager")
    ours, ids = triptych.load(run, "numpy"), tokenizer(TEXTS[0], return_tensors="pt").input_ids
    assert ours.tokenizer.encode(TEXTS[0]).ids == ids[0].tolist()
    expected = model(ids, **{"decoder_input_ids": ids} if has_encoder else {}).logits.detach()
    logits = ours.model(ids.numpy() if has_encoder else None, ids.numpy())
    assert abs(logits - expected.numpy()).max() < 1e-5 * expected.abs().max()


def test_a_start_token_opens_every_window_also_after_resuming(corpus, tmp_path, monkeypatch):
    save_case("llama", tmp_path / "start")
    save_tokenizer(tmp_path / "start", "<s> $A")
    batches, step = [], TorchTrainer.step
    monkeypatch.setattr(
        TorchTrainer, "step", lambda self, *given: batches.append(given[0]) or step(self, *given)
    )
    run = tmp_path / "run"
    triptych.train(run, corpus=corpus, start_from=tmp_path / "start", overrides={"steps": 1})
    triptych.train(run, resume=True, overrides={"steps": 2})
    assert [set(batch.tgt.ids[:, 0]) for batch in batches] == [{2}, {2}]
    assert not any(2 in batch.labels for batch in batches)


def test_a_run_resumes_without_the_model_that_it_started_from(checkpoints, corpus, tmp_path):
    start = shutil.copytree(checkpoints["gpt2"], tmp_path / "start")
    common = ["train", "--from", start, "--corpus", corpus, "--set=schedule=inverse_sqrt"]
    common += ["--set=checkpoint_every=1", "--set=batch_tokens=40"]
    run_cli(*common, "--out", tmp_path / "unbroken", "--steps=4")
    run_cli(*common, "--out", tmp_path / "run", "--steps=2")
    shutil.rmtree(start)
    assert run_cli(*common, "--out", tmp_path / "run", "--steps=3", "--resume").status == 0
    assert run_cli("train", "--out", tmp_path / "run", "--steps=4", "--resume").status == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 2
    other = run_cli("train", "--out", tmp_path / "run", "--resume", "--from", checkpoints["gpt2"])
    other.assert_refused(f"started from {start}")

    run_cli("train", "--out", tmp_path / "run", "--overwrite", "--steps=3", "--corpus", corpus)
    names = {path.name for path in (tmp_path / "run/checkpoints").glob("*/*")}
    assert names == {path.name for path in latest(tmp_path / "run").iterdir()}
    assert len(names) == 5, "nothing of the first model's tokenizer may stay"


def test_a_run_starts_from_another_run(project, unbroken):
    first = project.train("--from", unbroken, "--steps=1", "--set=learning_rate=1e-30")
    loss = metrics(unbroken)[-1]["validation_loss"]
    assert first.json["validation"]["loss"] == pytest.approx(loss, abs=1e-12)
    assert f"step 0: validation loss {loss:.3f}" in first.err


@pytest.mark.parametrize(
    ("name", "more", "words"),
    [
        ("bert", ["--src=a"], ["an encoder alone"]),
        ("gpt2", ["--src=a"], ["a decoder alone", "--corpus"]),
        ("bart", ["--corpus=corpus"], ["has an encoder"]),
        ("bart", [], ["give --src, --tgt, --val-src, --val-tgt"]),
        ("modern", ["--corpus=corpus"], ["no weights to start from"]),
        ("gpt2", ["--corpus=corpus", "modern"], ["choose one"]),
        ("gpt2", ["--corpus=corpus", "--set=vocab_size=500"], ["vocab_size cannot be set"]),
        ("gpt2", ["--corpus=corpus", "--set=d_ff=7"], ["shape"]),
    ],
    ids=str,
)
def test_what_cannot_be_started_from_is_refused(
    checkpoints, corpus, monkeypatch, name, more, words
):
    monkeypatch.chdir(corpus.parent)
    refused = run_cli("train", "--out=run", "--from", checkpoints.get(name, name), *more)
    refused.assert_refused(*words)
    assert not (corpus.parent / "run").exists()
