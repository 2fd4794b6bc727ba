"""A run that is stopped, in whatever way, goes on to the weights of one that was not."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import triptych
from tests.support import ROOT, run_cli
from tests.training.support import assert_same_run, latest, losses, metrics
from triptych.training.folder import RunFolder


def test_the_folder_alone_is_enough_to_resume(project, unbroken):
    run = project.path / "run"
    project.train("--steps=7")
    assert run_cli("train", "--resume", "--out", run, "--steps=12").status == 0
    assert_same_run(run, unbroken)


def test_what_is_changed_on_resuming_holds_even_if_no_checkpoint_follows(
    project, unbroken, monkeypatch
):
    def die(*_):
        raise SystemExit(137)

    project.train("--steps=7")
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "log", die)
        assert project.train("--resume", "--steps=12").status == 137
    assert run_cli("train", "--resume", "--out", project.path / "run").status == 0
    assert_same_run(project.path / "run", unbroken)


def test_a_model_that_cannot_fit_is_refused_before_anything_is_written(project):
    project.train("--set", "d_ff=100000000000").assert_refused("needs about")
    assert not (project.path / "run").exists()


def test_a_run_goes_from_pytorch_to_flax_and_back_even_with_dropout(project, unbroken):
    project.train("--steps=3")
    in_flax = project.train("--resume", "--steps=9", "--impl=flax")
    assert in_flax.json["compilations"] == 2  # the step and the validation loss, over two epochs
    project.train("--resume")
    starts = {
        line["step"]: line["impl"] for line in metrics(project.path / "run") if "impl" in line
    }
    assert starts == {1: "torch", 4: "flax", 10: "torch"}
    assert_same_run(project.path / "run", unbroken, tolerance=1e-10)


def test_resuming_a_finished_run_reports_it_and_changes_nothing(project):
    first = project.train("--steps=2")
    before = (project.path / "run/metrics.jsonl").read_text()
    assert project.train("--steps=2", "--resume").json == first.json
    assert (project.path / "run/metrics.jsonl").read_text() == before


@pytest.fixture
def usual_signals():
    """Background jobs ignore Ctrl-C. Afterwards, the handlers must be as they were."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    assert {number: signal.signal(number, before[number]) for number in usual} == usual


@pytest.mark.parametrize(
    ("signals", "status"), [([signal.SIGINT], 130), ([signal.SIGTERM] * 2, 143)], ids=str
)
def test_ctrl_c_and_sigterm_save_the_step_that_was_running(
    project, unbroken, monkeypatch, usual_signals, signals, status
):
    log = RunFolder.log

    def interrupt_step_6(self, record):
        log(self, record)
        for number in signals if record["step"] == 6 else []:
            signal.raise_signal(number)

    monkeypatch.setattr(RunFolder, "log", interrupt_step_6)
    stopped = project.train()
    assert (stopped.status, latest(project.path / "run").name) == (status, "step-0000006")
    assert "--resume" in stopped.err
    project.train("--resume")
    assert_same_run(project.path / "run", unbroken)


def test_sigterm_does_not_wait_for_the_last_validation_which_resuming_makes_up(
    project, unbroken, monkeypatch, usual_signals
):
    def terminated(*_):
        signal.raise_signal(signal.SIGTERM)
        yield "the first translation"
        pytest.fail("the validation went on")

    with monkeypatch.context() as patch:
        patch.setattr("triptych.training.translation.Translation.generate", terminated)
        assert project.train().status == 143
    assert_same_run(project.path / "run", unbroken)
    assert project.train("--resume").status == 0
    assert metrics(project.path / "run")[12:] == metrics(unbroken)[12:]


def test_a_killed_process_leaves_a_run_that_generates_and_resumes(project, unbroken):
    run, arguments = project.path / "run", project.arguments("--set=checkpoint_every=1")
    with subprocess.Popen([sys.executable, "-m", "triptych", *arguments], cwd=ROOT) as process:
        while process.poll() is None and len(RunFolder(run).checkpoints()) < 2:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert len(triptych.load(run, impl="numpy").generate(["eins"])) == 1
    assert project.train("--resume").status == 0
    assert_same_run(run, unbroken)


def test_the_folder_can_be_resumed_as_it_is_at_any_moment_of_a_save(project, unbroken, monkeypatch):
    """Copies the folder before each flush, rename and deletion: that is what a kill would leave."""
    run, moments = project.path / "run", []
    project.train("--steps=8")

    def copying_first(function):
        def wrapper(*arguments, **keywords):
            moments.append(shutil.copytree(run, project.path / f"moment-{len(moments)}"))
            return function(*arguments, **keywords)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        project.train("--resume")

    assert {latest(moment).name for moment in moments} == {"step-0000008", "step-0000012"}
    for moment in moments:
        assert project.train("--resume", out=moment.name).status == 0
        assert_same_run(moment, unbroken)
        assert not list(moment.rglob(".*"))


def test_half_a_line_of_metrics_is_dropped(project, unbroken):
    project.train("--steps=4")
    with (project.path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    project.train("--resume")
    assert losses(project.path / "run") == losses(unbroken)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--seed=1", ["seed = 0", "with 1"]),
        ("--set=d_ff=20", ["d_ff = 12", "with 20"]),
        ("--steps=1", ["at step 2"]),
    ],
)
def test_a_run_does_not_resume_as_another(project, argument, words):
    project.train("--steps=2")
    project.train("--resume", argument).assert_refused(*words)


def test_a_run_does_not_resume_on_other_text(project):
    project.train("--steps=2")
    shutil.copy(project.path / "src", project.path / "tgt")
    project.train("--resume").assert_refused("not the text that the run was started on")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("optimizer.safetensors", "", ["step-0000002", "damaged"]),
        ("training.json", '{"format_version": 1}', ["step-0000002", "damaged"]),
        ("training.json", '{"format_version": 2}', ["format_version 2"]),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(project, name, text, words):
    project.train("--steps=2")
    (latest(project.path / "run") / name).write_text(text)
    project.train("--resume").assert_refused(*words)


def test_a_run_stored_in_format_version_1_still_resumes(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("run_v1"), tmp_path / "run")
    stored = losses(run)  # the checkpoint is of step 2, and the metrics go on to step 4
    assert run_cli("train", "--resume", "--out", run, "--steps=4").status == 0
    assert losses(run) == pytest.approx(stored, abs=1e-5)
