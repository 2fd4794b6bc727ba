"""A capture's file stands in for its model, and the command line takes every kind of side."""

import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from triptych import InputError, capture, diff
from triptych.cli import main

STORED = Path(__file__).with_name("capture_v1.safetensors")
X, W = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]]), np.arange(9.0).reshape(3, 3) / 10

SIDES = """
import numpy as np
W = np.arange(9.0).reshape(3, 3) / 10
def original(x):
    print("chatter")
    return np.tanh(x @ W)
def port(features):
    return np.sin(features @ W)
def broken(x):
    return x @ W[:2]
"""


def test_a_capture_of_version_1_still_opens():
    """It is of `np.tanh(x @ W)`, on line 6 of a file like SIDES."""
    assert diff(STORED, lambda x: np.tanh(x @ W), X).ok
    result = diff(STORED, lambda x: np.tanh(x @ W.T))
    assert (result.first.original.line, result.first.original.source) == (
        6,
        "return np.tanh(x @ W)",
    )
    assert [(note.kind, note.original) for note in result.weights] == [("transposed", "W")]


def test_a_file_gives_the_same_answer_as_its_model(tmp_path):
    original, port = (torch.nn.Linear(3, 3).to(torch.bfloat16) for _ in range(2))
    capture(original, X, gradients=True).save(path := tmp_path / "original.safetensors")
    stored, live = diff(path, port, X), diff(original, port, X)
    assert replace(stored, first=None, last=None) == replace(live, first=None, last=None)
    assert stored.first.original.line == live.first.original.line
    assert diff(path, original, gradients=True).gradients.ok


def test_other_inputs_and_other_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="captured on other inputs"):
        diff(STORED, np.tanh, X + 1)
    path = tmp_path / "file.safetensors"
    save_file({"w": W}, path, {"format": "triptych-capture", "version": "3"})
    with pytest.raises(InputError, match="version 3"):
        diff(path, np.tanh, X)
    path.write_bytes(cut := STORED.read_bytes()[:-9])
    with pytest.raises(InputError, match="a whole capture"):
        diff(path, np.tanh, X)
    with pytest.raises(InputError, match="was not replaced"):
        capture(np.tanh, X).save(path)
    assert path.read_bytes() == cut


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("sides.py").write_text(SIDES)
    np.savez("inputs.npz", x=X)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["diff", *arguments])
        return exit.value.code, *capfd.readouterr()

    return run


def test_the_command_prints_json_alone_and_exits_1_on_a_difference(command):
    status, out, _ = command(
        "sides.py:original", "sides.py:port", "--inputs", "inputs.npz", "--json"
    )
    first = json.loads(out)["first"]
    assert (status, first["original"]["line"], first["port"]["line"]) == (1, 6, 8)
    status, out, _ = command(str(STORED), "sides.py:original")
    assert status == 0 and out.startswith("The models agree")


def test_a_crash_shows_their_traceback_and_exits_2(command):
    status, out, err = command("sides.py:original", "sides.py:broken", "--inputs", "inputs.npz")
    assert (status, out) == (2, "")
    assert 'sides.py", line 10, in broken' in err and "diffing" not in err


def test_ids_that_a_model_refuses_get_one_line_and_no_traceback(command):
    np.savez("ids.npz", *np.full((2, 1, 4), 10**6))
    status, _, err = command("tiny", "tiny", "--inputs", "ids.npz", "--frameworks", "numpy,numpy")
    assert status == 2 and "the original cannot take these inputs" in err
    assert "Traceback" not in err


@pytest.mark.parametrize("dtype", ["uint16", "uint32", ">i8"])
def test_ids_may_be_stored_in_a_type_that_pytorch_cannot_index_with(dtype):
    table = torch.nn.Embedding(9, 4)
    assert diff(table, lambda ids: table.weight[ids], np.arange(9).astype(dtype)).ok


def test_text_is_read_by_the_side_that_is_a_model(command, checkpoints):
    model = str(checkpoints["gpt2"])
    Path("theirs.py").write_text(
        f"import transformers\nmodel = transformers.GPT2LMHeadModel.from_pretrained({model!r})"
    )
    assert command("theirs.py:model", model, "--text", "a cat sat")[0] == 0
    status, _, err = command("theirs.py:model", "theirs.py:model", "--text", "a cat")
    assert status == 2 and "--tokenizer" in err


def test_a_saved_capture_holds_no_absolute_path(tmp_path, monkeypatch):
    here, path = Path(__file__), tmp_path / "capture.safetensors"
    for folder, file in ((here.parents[1], "diff/test_capture.py"), (tmp_path, "test_capture.py")):
        monkeypatch.chdir(folder)
        capture(lambda x: (lambda y: np.tanh(y @ W))(x), X).save(path)
        assert str(here.parent).encode() not in path.read_bytes()
        assert diff(path, lambda x: np.sin(x @ W)).first.original.file == file


def test_a_list_of_ids_in_a_capture_of_version_1_is_one_output():
    """It is of `lambda ids: ids.tolist()`, on [[11, 22, 33], [44, 55, 66]]."""
    stored = STORED.with_name("capture_v1_list.safetensors")
    assert diff(stored, lambda ids: ids.tolist()).ok
    assert not diff(stored, lambda ids: ids[::-1].tolist()).ok


def test_an_ordinary_file_of_inputs_fits_parameters_of_other_names(command):
    Path("two.py").write_text(
        "def original(input_ids, attention_mask):\n"
        "    return dict(sum=input_ids + attention_mask, n=1)\n"
        "def port(input_ids, mask): return input_ids + mask\n"
        "def wrapper(**inputs): return port(inputs['input_ids'], inputs['attention_mask'])\n"
    )
    np.savez("two.npz", attention_mask=X.astype(ml_dtypes.bfloat16), input_ids=X * 2)
    for port in ("two.py:port", "two.py:wrapper"):
        arguments = "two.py:original", port, "--inputs", "two.npz"
        assert [command(*arguments, *more)[0] for more in ([], ["--outputs", "sum"])] == [1, 0]
    status, _, err = command("two.py:port", "sides.py:port", "--inputs", "two.npz")
    assert status == 2 and "no place for the input" in err
