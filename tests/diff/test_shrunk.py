"""On a shrunk architecture the faithful port passes, and one with any setting altered fails."""

import json

import pytest

from benchmarks.ports import shrunk
from tests.support import run_cli
from triptych import diff

pytestmark = pytest.mark.slow

PORT = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("cohere2")
def forward(ids, mask=None): return model(ids, attention_mask=mask).logits
def step(ids, cache): return model(ids, cache=cache, use_cache=True)
"""


@pytest.mark.parametrize("name", ["llama", "stablelm"])
def test_every_setting_that_matters_is_noticed(name, tmp_path):
    folder = shrunk.shrunk(name, tmp_path)
    right = shrunk.in_transformers(folder)
    assert diff(folder, right).ok
    noticed = {}
    for setting, table in shrunk.alterations(shrunk.table_of(folder)):
        port = shrunk.in_transformers(folder, table)
        if port and shrunk.computes_otherwise(right, port):
            noticed[setting] = not diff(folder, port).ok
    assert len(noticed) >= 5 and all(noticed.values()), noticed


def test_the_command_has_transformers_run_a_family_that_we_lack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shrunk.shrunk("cohere2", tmp_path)
    (tmp_path / "port.py").write_text(PORT)
    options = "--step", "port.py:step", "--report", "diff.md", "--json"
    answer = run_cli("diff", "cohere2", "port.py:forward", *options)
    result = json.loads(answer.out)
    assert answer.status == 0 and [x["outcome"] for x in result["trials"]] == ["held"] * 6
    assert "run by transformers, because 'cohere2' is no family of ours" in result["notes"][0]
    assert "The models agree" in (tmp_path / "diff.md").read_text(encoding="utf-8")
