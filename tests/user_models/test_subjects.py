"""Every kind of model can be listed, called and given other weights, and is left as it was."""

import operator

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from triptych import InputError
from triptych.verify.user_models.crashes import Crash
from triptych.verify.user_models.importing import imported
from triptych.verify.user_models.subjects import hold

X = np.array([1.0, 2.0], np.float32)


def bound_dense():
    model = linen.Sequential([linen.Dense(2)])
    return model.bind(model.init(jax.random.key(0), X))


MODELS = {
    "0.weight 0.bias": lambda: torch.nn.Sequential(torch.nn.Linear(2, 2)),
    "layers.0.kernel layers.0.bias": lambda: nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0))),
    "layers_0.kernel layers_0.bias": bound_dense,
    "weight bias": lambda: eqx.nn.Linear(2, 2, key=jax.random.key(0)),
}


@pytest.mark.parametrize("paths", MODELS)
def test_a_copy_runs_on_other_weights_and_the_model_keeps_its_own(paths):
    subject = hold(MODELS[paths]())
    before = subject(X).tolist()
    matrix, bias = paths.split()
    assert set(subject.weights()) == {matrix, bias}
    twin = subject.private_copy()
    twin.rewrite(matrix, lambda array: np.copyto(array, 2 * np.eye(2)))
    twin.rewrite(bias, lambda array: array.fill(1))
    assert twin.run_rewritten(operator.call, X).tolist() == [3, 5]
    assert subject(X).tolist() == before


def test_running_statistics_and_random_generators_are_put_back():
    in_torch = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Dropout())
    in_nnx = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    batch = np.arange(40, dtype=np.float32).reshape(20, 2)
    for subject in (hold(in_torch), hold(lambda x: in_nnx(x))):
        results = []
        for _ in range(2):
            with subject.unchanged():
                results.append(subject(batch).tolist())
        assert results[0] == results[1]
    assert in_torch[0].running_mean.tolist() == in_nnx.layers[0].mean[...].tolist() == [0, 0]
    trainable = [path for path, weight in hold(in_torch).weights().items() if weight.trainable]
    assert trainable == ["0.weight", "0.bias"]


def test_a_functions_weights_and_framework_are_found_in_its_closure():
    params = {"layers": [{"w": jnp.ones((2, 2))}], "steps": jnp.arange(2)}
    subject = hold(jax.jit(lambda x: x @ params["layers"][0]["w"]))
    assert (subject.framework, list(subject.weights())) == ("jax", ["params.layers.0.w"])
    assert hold(lambda x: torch.relu(x)).framework == "torch"
    assert hold(lambda x: np.tanh(x)).framework == "numpy"


@pytest.mark.parametrize(
    ("model", "message"),
    [(linen.Dense(2), "bind"), (torch.nn.Linear, "is a class"), (3, "not int")],
)
def test_what_cannot_be_called_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        hold(model)


def test_two_files_each_import_their_own_siblings(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "parts.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "net.py").write_text("import parts\nf = lambda: parts.NAME")
    with imported(f"{tmp_path}/old/net.py:f", f"{tmp_path}/new/net.py:f") as functions:
        assert [function() for function in functions] == ["old", "new"]


def test_a_crash_shows_their_frames_alone(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(Crash) as crash, imported(f"{tmp_path}/broken.py:f"):
        pass
    assert crash.value.their_traceback().count("File ") == 1
