"""`triptych bench` on a user's own models."""

import numpy as np
import pytest

import triptych
from tests.benchmarking.support import output_of
from tests.support import run_cli
from triptych.benchmarking.compiling import jitted
from triptych.benchmarking.contest import choose
from triptych.benchmarking.own_models import OwnModels, opened, read_inputs

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 3, 4)
CODE = """
import numpy as np

print("a line that is not JSON")
weight = np.random.rand(4, 5)  # with no seed, so every process has another

def model(x):
    return np.tanh(x @ weight)

def port(features):
    return 1 - 2 / (np.exp(2 * features @ weight) + 1)

def wrong(x):
    return np.tanh(x @ weight) + 0.01
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    np.savez("inputs.npz", x=X)


def job_for(model, inputs):
    with opened([model], None) as sides:
        return OwnModels(sides, read_inputs([model], inputs, None, None), triptych.diff)


def test_two_models_that_agree_are_timed():
    options = "--inputs", "inputs.npz", "--rounds", 1, "--sweep", "batch=5", "--json"
    run = run_cli("bench", "mine.py:model", "mine.py:port", *options)
    (race,) = run.json["workloads"]
    assert race["title"] == "mine.py:model and mine.py:port, forward, batch 5 × length 3"
    assert race["agreement"][0].startswith("The models agree")
    timed = [entry["name"] for entry in race["entries"] if entry["seconds"]]
    assert (run.status, timed) == (0, ["original-written", "port-written"])


def test_models_that_differ_get_diffs_answer_and_no_time():
    run = run_cli("bench", "mine.py:model", "mine.py:wrong", "--inputs", "inputs.npz")
    assert run.status == 1
    assert "The models do not agree" in run.out
    assert "np.tanh(x @ weight) + 0.01" in run.out
    assert "median" not in run.out


def test_only_the_inputs_sizes_can_be_swept():
    run = run_cli("bench", "mine.py:model", "--inputs", "inputs.npz", "--sweep", "width=8")
    run.assert_refused("no width to sweep", "length")


def test_a_sweep_resizes_every_input_that_shares_the_axis():
    job = job_for(lambda x, mask, other: x * other, (X, np.ones((2, 3), bool), np.ones(4)))
    x, mask, other = job.at({"batch": 3, "length": 2}, []).inputs.args
    assert (mask.shape, other.shape) == ((3, 2), (4,))
    np.testing.assert_array_equal(x, X[[0, 1, 0], :2])


def test_a_compiled_call_gets_the_weights_and_inputs_as_arguments():
    import jax

    weight, seen = jax.numpy.ones((4, 5)), []

    def model(x, twice):
        seen.append(x)
        return {"y": x @ weight * (2 if twice else 1)}

    call, x = jitted(model), jax.numpy.asarray(X)
    for _ in range(2):
        np.testing.assert_allclose(call(x, twice=True)["y"], 2 * X @ np.ones((4, 5)), rtol=1e-6)
    assert [isinstance(x, jax.core.Tracer) for x in seen] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["nnx", "linen", "equinox"])
def test_a_module_of_any_jax_library_is_pickled_and_compiled(library, tmp_path):
    import equinox
    import jax
    from flax import linen, nnx

    key, dense = jax.random.key(0), linen.Sequential([linen.Dense(5)])
    model = {
        "nnx": lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)),  # whose call changes it
        "linen": lambda: dense.bind(dense.init(key, X[0])),
        "equinox": lambda: equinox.nn.Linear(3, 5, use_bias=False, key=key),
    }[library]()
    job = job_for(model, X[0]).at({}, [])
    workload, (compiled,) = job.workload(tmp_path), choose(job.contestants(), ["compiled"])
    assert output_of(compiled.build, workload.task) < 1e-6


@pytest.mark.slow
def test_objects_of_two_frameworks_are_timed_from_python():
    import jax
    import torch

    model = torch.nn.Linear(4, 5, bias=False)
    weight = jax.numpy.asarray(model.weight.detach().numpy())
    results = triptych.bench(
        model, lambda x: x @ weight.T, X, only="written,jax", rounds=1, threads=1
    )
    labels = {entry.label for entry in results.workloads[0].timed()}
    assert labels == {"PyTorch, as written", "JAX, as written", "JAX, compiled"}


def test_a_sweep_says_first_at_which_sizes_the_models_differ():
    results = triptych.bench("mine.py:model", "mine.py:wrong", inputs=X, sweep={"batch": [1, 2]})
    assert repr(results).strip().splitlines()[1] == "An output is wrong at batch 1; batch 2."
