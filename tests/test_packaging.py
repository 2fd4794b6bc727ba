"""The package works as people install it: in a new environment, with today's dependencies."""

import json
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from tests.support import ROOT, run_cli
from triptych.cli import commands

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
PACKAGES = {"triptych", "triptych_specs", "impl_torch", "impl_flax", "impl_numpy"}

# Each command once, in this order, with words that it must print.
USES = {
    'compare facebook/bart-base --text "Two dogs play in the snow."': "All three agree",
    "count facebook/bart-base": "139,420,416",
    'generate facebook/bart-base --text "Two dogs <mask> in the snow."': "playing in the snow",
    "show attention": "MultiHeadAttention",
    "check port.py:forward": "agrees",
    "diff port.py:original port.py:ported --inputs inputs.npz --frameworks torch,jax": "agree:",
    "train --out run --steps 2 --set max_len=48": "BLEU",
    "exercises answers": "Wrote 15 blanks",
    "mark solved softmax": "1 of 1 right",
    "export run exported": "Exported as",
    "shrink facebook/bart-base small": "Shrunk bart",
    "bench tiny --only tuned --rounds 1 --out results": "Flax",
    "report tiny --benchmarks results --training run": "All three agree",
}

# A user's project, whose own `shared` must neither break ours nor be hidden by it.
PROJECT = {
    "solved/exercises.toml": 'framework = "torch"\n',
    "solved/ex01_softmax.py": "def softmax(scores):\n    return scores.softmax(-1)\n",
    "shared.py": "from impl_numpy import Transformer\n",
    "port.py": """
import shared

def forward(config, weights, src, tgt):
    return shared.Transformer.from_weights(config, weights)(src, tgt)

def original(x):
    return x.exp().sum(dim=1)

def ported(x):
    import jax.numpy as jnp
    return jnp.exp(x).sum(axis=1)
""",
}


def write_project(folder):
    for name, code in PROJECT.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    np.savez(folder / "inputs.npz", x=np.linspace(0, 1, 6, dtype=np.float32).reshape(2, 3))


def run(*command, cwd=None):
    """Without whatever would lead back to the checkout, and under no constraints."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    env["PIP_CONSTRAINT"] = os.devnull
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(params=["a wheel", "the last commit, on the newest Python"])
def installed(request, tmp_path_factory):
    """The scripts of a new environment with Triptych in it."""
    folder, is_wheel = tmp_path_factory.mktemp("install"), request.param == "a wheel"
    python = sys.executable if is_wheel else os.environ.get("NEWEST_PYTHON", sys.executable)
    run(python, "-m", "venv", folder / "environment")
    scripts = folder / "environment" / ("Scripts" if os.name == "nt" else "bin")
    packages = [f"git+{ROOT.as_uri()}"]
    if is_wheel:
        copy = shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".*", "runs"))
        run(scripts / "pip", "wheel", copy, "--no-deps", "--wheel-dir", folder)
        # The newest torch brings gigabytes of CUDA, and once is enough for that.
        torch = re.findall(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.M)
        packages = [*folder.glob("*.whl"), *torch]
    run(scripts / "pip", "install", "--no-compile", *packages)
    yield scripts
    shutil.rmtree(folder)


@pytest.mark.packaging
def test_every_command_runs_in_a_new_environment_beside_a_users_shared(installed, tmp_path):
    write_project(tmp_path)
    code = """
import importlib.metadata, json
from triptych import TransformerConfig
print(json.dumps([file.as_posix() for file in importlib.metadata.files("triptych")]))
"""
    files = json.loads(run(installed / "python", "-c", code, cwd=tmp_path))
    assert {file.split("/")[0] for file in files if file.endswith(".py")} == PACKAGES
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(files)

    assert VERSION in run(installed / "python", "-m", "triptych", "--version", cwd=tmp_path)
    for use, words in USES.items():
        assert words in run(installed / "triptych", *shlex.split(use), cwd=tmp_path), use


def test_no_command_is_left_out_of_the_test_above():
    names = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    assert {use.split()[0] for use in USES} == names


def test_a_port_may_import_its_own_shared(tmp_path):
    write_project(tmp_path)
    assert run_cli("check", tmp_path / "port.py:forward", "--json").json["ok"]


def test_the_version_is_the_projects():
    answer = run_cli("--version")
    assert (answer.status, answer.out) == (0, f"triptych {VERSION}\n")
