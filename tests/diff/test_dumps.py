"""Dumped tensors, with no graph, stand in for a port."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.diff.small_llama import IDS, llama
from triptych import InputError, capture, diff


@pytest.fixture(scope="module")
def original():
    return capture(llama(), IDS)


def dumped(**slip):
    """Flat, as a C program would write them."""
    tensors, counts = {}, Counter()

    def keep(name, x):
        tensors[f"{name}-{counts[name]}"] = x.ravel()
        counts[name] += 1

    tensors["result"] = llama(**slip, keep=keep)(IDS).ravel()
    return tensors


def saved(tensors, folder, kind="npz"):
    path = folder / f"dump.{kind}"
    if kind == "npz":
        np.savez(path, **tensors)
    elif kind == "safetensors":
        save_file(tensors, path)
    else:
        path.mkdir(exist_ok=True)
        for name, x in tensors.items():
            np.save(path / name, x)
    return path


@pytest.mark.parametrize("kind", ["npz", "safetensors", "folder"])
@pytest.mark.parametrize(
    ("slip", "last", "first", "line"),
    [
        ({"gain": 1.1}, "ffn_inp-1", "l_out-1", "np.tanh"),
        ({"tiled": "v"}, "Qcur-0", "ffn_inp-0", "@ v"),
    ],
)
def test_the_last_twin_the_first_without_and_the_lines_between_are_named(
    original, tmp_path, kind, slip, last, first, line
):
    assert diff(original, saved(dumped(), tmp_path, kind)).ok
    result = diff(original, saved(dumped(**slip), tmp_path, kind))
    assert not result.ok and (result.last.port.module, result.first.port.module) == (last, first)
    sources = " ".join(at.source for at in result.between)
    assert line in sources and "TABLE" not in sources and "The lines between" in repr(result)


def test_names_and_their_order_do_not_matter_and_either_side_may_be_the_dump(original, tmp_path):
    tensors = dumped(gain=1.1)
    path = saved(dict(zip("gcfaebd", tensors.values(), strict=True)), tmp_path, "safetensors")
    result = diff(path, original)
    assert (result.last.original.module, result.first.original.module) == ("e", "b")


def test_a_dump_without_the_output_does_not_agree(original, tmp_path):
    result = diff(original, saved(dict(list(dumped().items())[:-1]), tmp_path))
    assert not result.ok and result.first is None and result.last.port.module == "l_out-1"
    assert "bug" not in result.verdict


def test_a_step_too_many_is_not_hidden_by_the_right_value_before_it(original, tmp_path):
    tensors = dumped()
    assert not diff(original, saved(tensors | {"a": np.tanh(tensors["result"])}, tmp_path)).ok


def test_the_ids_may_be_in_the_dump_and_half_precision_is_recognised(tmp_path):
    def rounded(tensors):
        return {k: x.astype(ml_dtypes.bfloat16).astype(np.float32) for k, x in tensors.items()}

    result = diff(llama(), saved(rounded(dumped()) | {"tokens": IDS}, tmp_path))
    assert result.ok and result.precision == "bfloat16"
    assert result.tolerance < 0.1
    assert not diff(llama(), saved(rounded(dumped(base=300.0)), tmp_path), IDS).ok
    result = diff(llama(), saved(rounded(dumped(gain=2)), tmp_path), IDS)
    assert (result.last.port.module, result.first.port.module) == ("ffn_inp-1", "l_out-1")
    with pytest.raises(InputError, match="give the inputs"):
        diff(llama(), saved(dumped(), tmp_path))
