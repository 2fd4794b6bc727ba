"""Our own format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import impl_numpy
from tests.configs import VARIANTS
from tests.support import TINY
from tests.tiny_checkpoints import TEXTS
from triptych import InputError, init_weights, load, save
from triptych.models.checkpoints.native import FILE_NAMES
from triptych.models.running.backends import IMPLEMENTATIONS
from triptych.models.sources import resolve

SAMPLE = Path(__file__).with_name("format_1")


def tiny(seed=0):
    return impl_numpy.Transformer.from_weights(TINY, init_weights(TINY, seed))


def assert_holds(folder, impl, weights):
    loaded = load(folder, impl, optimize=False).model.to_weights()
    assert {k: v.tobytes() for k, v in loaded.items()} == {
        k: v.tobytes() for k, v in weights.items()
    }


@pytest.mark.parametrize(("variant", "dtype"), [("paper", "float32"), ("bart-like", "float64")])
def test_what_one_saves_the_others_load_bit_for_bit(backend, tmp_path, variant, dtype):
    config = VARIANTS[variant]
    weights = init_weights(config, dtype=dtype)
    with backend.running(dtype):
        save(backend.build(config, weights), tmp_path / "saved")
    for impl in IMPLEMENTATIONS:
        assert_holds(tmp_path / "saved", impl, weights)


@pytest.mark.parametrize("family", ["bart", "gpt2", "marian"])
def test_a_converted_checkpoint_keeps_its_tokenizer_and_settings(checkpoints, tmp_path, family):
    original = load(checkpoints[family], "torch")
    save(original, tmp_path / "saved")
    saved = load(tmp_path / "saved", "numpy")
    assert (saved.config, saved.settings) == (original.config, original.settings)
    assert saved.generate(TEXTS) == original.generate(TEXTS)


def test_nothing_is_overwritten_unasked_or_half_written(tmp_path, monkeypatch):
    folder = tmp_path / "saved"
    save(tiny(), folder)
    with pytest.raises(InputError, match="not empty"):
        save(tiny(1), folder)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr("safetensors.numpy.save_file", full_disk)
        save(tiny(1), folder, overwrite=True)
    assert_holds(folder, "numpy", init_weights(TINY, 0))

    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        save(tiny(1), folder, overwrite=True)
    (folder / "notes.txt").unlink()
    save(tiny(1), folder, overwrite=True)
    assert_holds(folder, "numpy", init_weights(TINY, 1))
    assert list(tmp_path.iterdir()) == [folder]


def test_a_model_whose_files_have_changed_is_not_saved_as_another(tmp_path):
    save(tiny(0), tmp_path / "first")
    loaded = load(tmp_path / "first", "numpy")
    save(tiny(1), tmp_path / "first", overwrite=True)
    with pytest.raises(InputError, match="has changed"):
        save(loaded, tmp_path / "second")


def test_a_stored_sample_of_format_1_still_gives_what_it_gave():
    expected = json.loads(SAMPLE.with_suffix(".json").read_text())
    loaded = load(SAMPLE, "numpy")
    logits = loaded.model(**loaded.tokenize(expected["text"]), tgt=np.array([[1, 3]]))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-5)
    assert loaded.generate(expected["text"]) == [expected["generated"]]


def test_a_newer_format_is_refused(tmp_path):
    config = shutil.copytree(SAMPLE, tmp_path / "newer") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format_version is 2"):
        load(config.parent)


def test_a_converted_checkpoint_keeps_the_heads_and_the_config_that_it_came_with(
    checkpoints, tmp_path
):
    save(load(checkpoints["bert"], "numpy"), tmp_path / "first")
    save(load(tmp_path / "first", "numpy"), tmp_path / "second")
    origin = resolve(tmp_path / "second").origin()
    stored = load_file(checkpoints["bert"] / "model.safetensors")
    assert origin.table == json.loads((checkpoints["bert"] / "config.json").read_text())
    heads = {name: x for name, x in stored.items() if name.startswith(("cls.", "bert.pooler."))}
    np.testing.assert_equal(origin.carried, heads)
    assert {path.name for path in (tmp_path / "second").iterdir()} <= FILE_NAMES
