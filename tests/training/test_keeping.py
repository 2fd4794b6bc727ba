"""A run removes only what a run wrote, and names what is damaged."""

import json
import shutil

import pytest

from tests.system.test_nothing_lost import contents, fill_the_disk
from tests.training.support import assert_same_run, latest


@pytest.fixture
def run(project, unbroken):
    """A finished run, with checkpoints of steps 8 and 12."""
    return shutil.copytree(unbroken, project.path / "run")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=str)
@pytest.mark.parametrize("step", ["step-1000", "step-0001000"])
def test_another_tools_run_is_not_taken_for_ours(project, step, flags):
    theirs = {f"checkpoints/{step}/model.pt": b"weights", "metrics.jsonl": b'{"step": 1}\n'}
    write(project.path / "run", theirs)
    refused = project.train(*flags)
    refused.assert_refused("not a run of Triptych's")
    assert "--overwrite" not in refused.err
    assert contents(project.path / "run") == theirs


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "latest", "checkpoints/step-0000016/model.safetensors"]
)
def test_somebody_elses_file_under_one_of_our_names_is_not_replaced(project, run, name, flag):
    write(run, {name: b'{"step": 99}\n'})
    before = contents(run)
    project.train(flag).assert_refused("Triptych did not write it", name.split("/model")[0])
    assert contents(run) == before


def test_notes_and_other_files_outlast_rotation_and_overwriting(project, run, unbroken):
    names = [
        "step-0000008/notes.txt",
        "step-0000012/plots/a.png",
        "step-1000/model.pt",
        ".step-x/a",
    ]
    theirs = {f"checkpoints/{name}": b"mine" for name in names}
    write(run, theirs)
    assert project.train("--resume", "--steps=20").status == 0
    assert contents(run / "checkpoints/step-0000008") == {"notes.txt": b"mine"}
    assert project.train("--overwrite").status == 0
    assert contents(run).keys() == contents(unbroken).keys() | theirs.keys()
    assert theirs.items() <= contents(run).items()
    assert_same_run(run, unbroken)


def test_on_a_full_disk_overwriting_leaves_the_old_run(project, run, monkeypatch):
    before = contents(run)
    fill_the_disk(monkeypatch)
    project.train("--overwrite").assert_refused("No space left")
    assert contents(run) == before


@pytest.mark.parametrize(
    "name", ["training.json", "tokenizer.json", "model.safetensors", "optimizer.safetensors"]
)
def test_a_cut_off_file_is_named_with_the_good_checkpoint(project, run, unbroken, name):
    file = latest(run) / name
    file.write_bytes(file.read_bytes()[:-40])
    good = run / "checkpoints/step-0000008"
    project.train("--resume").assert_refused(f"{file} is cut off", f"{good} is good")

    file.parent.rename(project.path / "damaged")  # as advised
    assert project.train("--resume").status == 0
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    "change",
    [
        {"step": "twelve"},
        {"step": 3},
        {"seconds": None},
        {"files": ["one"]},
        {"position": {"epoch": -1, "batch": 0}},
        {"position": {"epoch": 0.5}},
        {"recipe": {"model": {"num_heads": 7}}},
        {"format_version": None},
    ],
    ids=str,
)
def test_a_wrong_value_in_training_json_is_named(project, run, change):
    file = latest(run) / "training.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    project.train("--resume").assert_refused(file, "damaged", "step-0000008 is good")


def test_what_cannot_be_read_is_not_called_damaged_nor_a_bad_checkpoint_good(project, run):
    for file in run.glob("checkpoints/*/model.safetensors"):
        file.unlink()
    refused = project.train("--resume")
    refused.assert_refused("cannot read", "model.safetensors", "No such", "no good checkpoint")
    assert "damaged" not in refused.err
