"""`save` and `bench --out` replace only what they wrote, and only with something whole."""

import errno
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support import ROOT, TINY, run_cli
from tests.tiny_checkpoints import load_reference
from triptych import InputError, export, load, load_config, save
from triptych.benchmarking import load_results
from triptych.training.subwords import train_tokenizer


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


def killed_at_each_step(write, folder, monkeypatch):
    """Copies of the folder, as a kill before each rename, link or removal would leave it."""
    copies = []

    def copying_first(call):
        def step(*arguments, **keywords):
            if sys._getframe(1).f_globals["__name__"] != "shutil":
                copy = folder.with_name(f"killed-{len(copies)}")
                copies.append(shutil.copytree(folder, copy, symlinks=True))
            return call(*arguments, **keywords)

        return step

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "symlink", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        write()
    return copies


@pytest.mark.parametrize("has_links", [True, False])
def test_a_killed_save_leaves_the_old_model_or_the_new(folder, monkeypatch, has_links):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "not on this file system")

    def seen(path):
        loaded = readable(path)
        weights = {name: x.tobytes() for name, x in loaded.model.to_weights().items()}
        return loaded.config, weights, loaded.tokenizer.encode("zwei").ids

    if not has_links:
        monkeypatch.setattr(os, "symlink", refuse)
        monkeypatch.setattr(os, "link", refuse)
    old, other = seen(folder), readable(TINY.replace(d_ff=8, src_vocab_size=300))
    write = partial(save, other, tokenizer=train_tokenizer(["zwei"] * 9, 300), overwrite=True)
    copies = killed_at_each_step(partial(write, folder), folder, monkeypatch)
    new = seen(folder)
    states = [[old, new].index(seen(copy)) for copy in copies]
    assert states == sorted(states) and set(states) == {0, 1}
    assert not list(folder.glob(".*"))
    for copy in copies:  # and the next save mends it
        write(copy)
        assert seen(copy) == new
        assert not any(path.is_symlink() for path in copy.glob("[!.]*"))


def test_a_killed_export_opens_in_transformers_as_the_old_model_or_the_new(
    checkpoints, tmp_path, monkeypatch
):
    def seen(path):
        model, tokenizer = load_reference(path)
        assert load_config(path).stacks == load_config(checkpoints[model.config.model_type]).stacks
        return sum(x.sum().item() for x in model.parameters()), tokenizer("A child").input_ids

    export(checkpoints["gpt2"], folder := tmp_path / "out")
    write, old = partial(export, checkpoints["bert"], folder, overwrite=True), seen(folder)
    copies = killed_at_each_step(write, folder, monkeypatch)
    versions = [old, seen(folder)]
    assert {versions.index(seen(copy)) for copy in copies[::2]} == {0, 1}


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
