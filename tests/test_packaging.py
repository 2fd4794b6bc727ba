"""The installed package works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.packaging


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--no-deps", "--quiet"], check=True)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(tmp_path, route):
    package, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if route == "wheel":
        copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "runs"))
        pip("wheel", copy, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
    pip("install", package, "--target", site)

    packages = {path.parent.name for path in site.glob("*/__init__.py")}
    assert packages == {"triptych", "triptych_specs", "impl_torch", "impl_flax", "impl_numpy"}
    for name in packages:
        assert (site / name / "py.typed").exists()

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    assert str(site) in run(sys.executable, "-c", "import triptych; print(triptych.__file__)")
    assert json.loads(run(site / "bin" / "triptych", "compare", "tiny", "--json"))["ok"]
    if route == "wheel":
        run(site / "bin" / "triptych", "report", "tiny", "-o", "report.html")
        assert "MultiHeadAttention" in (tmp_path / "report.html").read_text(encoding="utf-8")
