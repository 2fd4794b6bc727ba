"""The examples, and the Python in the README and the docs, run as they stand."""

import re
import runpy
import sys

import pytest

import triptych
from tests.support import ROOT

PAGES = ["README.md", *(f"docs/{page}.md" for page in ("architecture", "config", "checkpoints"))]
PAGES += ["docs/generation.md", "docs/porting.md"]
_HUB_ID = re.compile(r'"(facebook|distilbert|google-bert|HuggingFaceTB|sentence-transformers)/')


def case(name, code):
    marks = [pytest.mark.pretrained] if _HUB_ID.search(code) else []
    marks += [pytest.mark.slow] if "triptych.train(" in code else []
    return pytest.param(name, code, id=name, marks=marks)


EXAMPLES = [case(path.name, path.read_text()) for path in sorted(ROOT.glob("examples/*.py"))]
SNIPPETS = [
    case(f"{page}-{index}", code)
    for page in PAGES
    for index, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
]


@pytest.mark.parametrize(("name", "code"), EXAMPLES)
def test_an_example_runs(name, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(("name", "code"), SNIPPETS)
def test_a_snippet_prints_what_its_comments_say(name, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile(code, name, "exec"), {})
    promised = re.findall(r"^print\(.*\)\s+# (.*)$", code, re.M)
    assert capsys.readouterr().out.splitlines() == promised != []


def test_every_exported_name_is_there_and_documented():
    for name in triptych.__all__:
        assert getattr(triptych, name).__doc__


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
