"""`save` and `bench --out` replace only what they wrote, and only with something whole."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, run_cli
from triptych import InputError, load, save
from triptych.benchmarking import load_results


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def fill_the_disk(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)


def readable(model):
    return load(model, "numpy", optimize=False)


@pytest.fixture
def folder(tmp_path):
    """A checkpoint with a tokenizer and generation settings."""
    return shutil.copytree(ROOT / "tests/checkpoints/format_1", tmp_path / "model")


def test_new_weights_leave_the_tokenizer_the_settings_and_the_permissions(folder):
    loaded, before = readable(folder), contents(folder)
    settings, weights = loaded.settings, loaded.model.to_weights()
    doubled = {name: 2 * weight for name, weight in weights.items()}
    (folder / ".DS_Store").write_text("Finder's")
    folder.chmod(0o700)
    (folder / "model.safetensors").chmod(0o600)

    save(type(loaded.model).from_weights(loaded.config, doubled), folder, overwrite=True)
    saved = readable(folder)
    assert all((saved.model.to_weights()[name] == doubled[name]).all() for name in doubled)
    assert (saved.settings, bool(settings.eos_token_ids)) == (settings, True)
    assert contents(folder)["tokenizer.json"] == before["tokenizer.json"]
    assert contents(folder).keys() == {*before, ".DS_Store"}
    modes = [path.stat().st_mode & 0o777 for path in (folder, folder / "model.safetensors")]
    assert modes == [0o700, 0o600]


def test_the_working_directory_can_be_saved_into(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(readable("tiny"), ".")
    save(readable("tiny"), ".", overwrite=True)
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]  # noqa: PTH208
    assert Path.cwd() == tmp_path.resolve()


def test_a_tokenizer_is_neither_lost_nor_given_to_another_vocabulary(folder):
    before = contents(folder)
    with pytest.raises(InputError, match="another vocabulary"):
        save(readable("tiny").model, folder, overwrite=True)
    assert contents(folder) == before


def test_another_tools_checkpoint_is_not_overwritten(folder):
    (folder / "config.json").write_text('{"model_type": "bert"}')
    before = contents(folder)
    with pytest.raises(InputError, match="did not write"):
        save(readable("tiny"), folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize("failing", range(6))
def test_a_move_that_fails_is_undone(folder, monkeypatch, failing):
    """As on Windows, when another program has one of the files open."""
    loaded, before, moves, rename = readable(folder), contents(folder), [], os.rename

    def sometimes(source, destination):
        # Whoever finds the config finds all the files that go with it.
        assert not (folder / "config.json").exists() or all((folder / x).exists() for x in before)
        moves.append(source)
        if len(moves) == failing + 1:
            raise PermissionError(errno.EACCES, "in use")
        rename(source, destination)

    monkeypatch.setattr(os, "rename", sometimes)
    with pytest.raises(InputError, match="in use"):
        save(loaded, folder, overwrite=True)
    assert contents(folder) == before


def test_on_a_full_disk_the_old_benchmark_results_stay(tmp_path, monkeypatch):
    results = load_results(ROOT / "tests/benchmarking/results_v1.json")
    results.save(tmp_path)
    before = contents(tmp_path)
    fill_the_disk(monkeypatch)
    with pytest.raises(InputError, match="No space left"):
        results.model_copy(update={"date": "later"}).save(tmp_path)
    assert contents(tmp_path) == before


def test_somebodys_own_bench_md_is_not_overwritten(tmp_path):
    (tmp_path / "bench.md").write_text("mine")
    run_cli("bench", "tiny", "--out", tmp_path).assert_refused("bench.md would be lost")
