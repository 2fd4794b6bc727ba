"""`triptych train`, as a user meets it."""

import json
import math

import pytest
import sacrebleu

import triptych
from tests.support import run_cli
from tests.training.support import assert_same_run, latest, losses, metrics
from triptych.models.checkpoints.choosing import choose_family
from triptych.training.folder import RunFolder
from triptych.training.recipe import RECIPES, make_recipe
from triptych.training.toy import toy_corpora


def test_with_no_files_it_learns_the_toy_task_and_all_three_run_the_result(tmp_path):
    run = run_cli("train", "--out", tmp_path)
    assert run.status == 0, run.err
    assert "tokens a second" in run.err
    for impl in ("numpy", "torch", "flax"):
        model = triptych.load(tmp_path, impl=impl)
        assert model.generate(["zweiundvierzig siebenundneunzig"]) == ["forty-two ninety-seven"]

    validation = toy_corpora()[1]
    translations = triptych.load(tmp_path, impl="numpy").generate(validation.sources)
    bleu = sacrebleu.corpus_bleu(translations, [validation.targets]).score
    assert metrics(tmp_path)[-1]["bleu"] == pytest.approx(bleu)
    assert bleu > 90
    assert f"{bleu:.1f}" in run.out
    assert "tok:13a" in run.out


def test_metrics_are_a_json_line_for_each_step_and_each_validation(unbroken):
    *steps, validation = metrics(unbroken)
    assert [record["step"] for record in steps] == list(range(1, 13))
    assert steps[-1]["epoch"] > 1
    assert steps[0]["learning_rate"] == pytest.approx(1e-3 / 3)
    assert steps[0]["loss"] == pytest.approx(math.log(300), abs=1)
    assert validation.keys() == {"step", "validation_loss", "bleu", "bleu_signature"}


def test_a_run_keeps_its_last_two_checkpoints_and_nothing_else(unbroken):
    assert {path.name for path in unbroken.iterdir()} == {"checkpoints", "latest", "metrics.jsonl"}
    kept = sorted(path.name for path in (unbroken / "checkpoints").iterdir())
    assert kept == ["step-0000008", "step-0000012"]


def test_windows_files_with_pairs_to_skip_give_the_same_run(project, unbroken):
    for name, extra in (("src", ["", "x"]), ("tgt", ["y", " "])):
        lines = extra + project.lines[name]
        (project.path / name).write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    run = project.train()
    assert run.json["training_pairs"] == {"kept": 50, "empty": 2, "too_long": 0}
    assert_same_run(project.path / "run", unbroken)


def test_another_seed_gives_another_run(project, unbroken):
    project.train("--seed=1", "--steps=1")
    assert losses(project.path / "run")[0] != losses(unbroken)[0]


def test_a_model_gives_the_architecture_and_the_tokenizer_the_vocabulary(project):
    run = project.train("tiny", "--set=d_ff=10", "--steps=1")
    config = triptych.load_config(project.path / "run")
    assert (config.d_model, config.num_decoder_layers, config.d_ff) == (24, 3, 10)
    assert config.src_vocab_size == config.tgt_vocab_size == run.json["vocab_size"] == 300


@pytest.mark.parametrize("name", RECIPES)
def test_the_shipped_recipes_are_valid(name):
    recipe = make_recipe(name, None, {})
    assert recipe.warmup_steps < recipe.steps


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--impl=numpy"], ["torch or flax", "no gradients"]),
        (["--steps=0"], ["steps"]),
        (["--set=lerning_rate=1"], ["did you mean 'learning_rate'"]),
        (["--set=num_heads=3"], ["num_heads 3"]),
        (["--set=num_beams=999"], ["num_beams"]),
        (["--set=src_vocab_size=500"], ["set vocab_size"]),
        (["--set=longest_sentence=2"], ["no usable pair", "50 have more than 2 tokens"]),
        (["encoder"], ["encoder and a decoder"]),
        (["--recipe=fast"], ["multi30k", "'fast'"]),
        (["--val-src=missing.txt"], ["missing.txt", "No such file"]),
        (["--resume"], ["no checkpoint to resume"]),
        (["--resume", "--overwrite"], ["choose one"]),
        (["--processes=2"], ["torchrun"]),
        (["--impl=flax", "--processes=2"], ["HOST:PORT"]),
        (["--impl=flax", "--processes=2", "--process-id=2"], ["from 0 to 1"]),
        (["--device=tpu"], ["cpu or cuda"]),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_anything_is_written(project, arguments, words):
    project.train(*arguments).assert_refused(*words)
    assert not (project.path / "run").exists()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("tgt", b"one\ntwo\n", ["has 50 lines", "has 2"]),
        ("val-src", b"", ["has 0 lines", "has 4"]),
        ("val-tgt", b"a\nb\n\xff\nd\n", ["val-tgt", "not UTF-8 at line 3"]),
    ],
)
def test_bad_files_are_refused_before_anything_is_written(project, name, data, words):
    (project.path / name).write_bytes(data)
    project.train().assert_refused(*words)
    assert not (project.path / "run").exists()


def test_files_come_in_fours(tmp_path):
    run = run_cli("train", "--src=a", "--tgt=b", "--out", tmp_path)
    run.assert_refused("--val-src, --val-tgt")


def test_a_run_is_overwritten_only_when_asked_and_other_files_stay(project):
    run = project.path / "run"
    project.train("--steps=2")
    (run / "notes.txt").write_text("mine")
    project.train("--steps=1").assert_refused("holds a run", "--resume", "--overwrite")
    project.train("--overwrite", "--set=longest_sentence=2").assert_refused("no usable pair")
    assert len(losses(run)) == 2

    assert project.train("--steps=1", "--overwrite").status == 0
    assert (len(losses(run)), latest(run).name) == (1, "step-0000001")
    assert (run / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("out", "words"), [(".", "not a run"), ("src", "not a folder")])
def test_what_is_not_a_run_is_never_overwritten(project, out, words):
    project.train("--overwrite", out=out).assert_refused(words)


def test_two_runs_cannot_share_a_folder(project):
    with RunFolder(project.path / "run").writing():
        project.train().assert_refused("another process is training")


@pytest.mark.parametrize("every", [1, 4])
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(
    project, unbroken, every
):
    run = project.path / "run"
    project.train("--steps=4")
    ruin = ["--set=learning_rate=1e300", f"--set=checkpoint_every={every}"]
    project.train("--resume", *ruin).assert_refused("not finite", "step-0000004")
    assert json.loads((latest(run) / "training.json").read_text())["step"] == 4

    assert project.train("--resume").status == 0
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("name", ["toy", "language", "multi30k", "multi30k-2017"])
def test_what_a_default_recipe_trains_can_be_exported(name):
    assert not choose_family(make_recipe(name, None, {}).config(), None).obstacles
