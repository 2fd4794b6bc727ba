"""What is said about the code stays true of the code."""

import importlib
import inspect
import re
import textwrap

import pytest

from tests.support import ROOT
from triptych.reporting.alignment import align
from triptych.reporting.concepts import CONCEPTS
from triptych.reporting.equations import typeset
from triptych.reporting.excerpts import find_excerpt
from triptych.running.backends import IMPLEMENTATIONS

DEFINITIONS = [name for concept in CONCEPTS.values() for name in (*concept.code, *concept.more)]


@pytest.mark.parametrize("impl", IMPLEMENTATIONS)
def test_whatever_a_note_quotes_is_in_that_implementations_readable_source(impl):
    files = (ROOT / f"impl_{impl}").glob("*.py")
    source = "".join(x.read_text() for x in files if x.stem not in ("fast", "training"))
    for concept in CONCEPTS.values():
        quoted = re.findall("`(.+?)`", concept.notes[impl])
        assert [code for code in quoted if code not in source] == [], concept.name


@pytest.mark.parametrize("impl", IMPLEMENTATIONS)
def test_an_excerpt_is_the_source_that_python_runs(impl):
    step = importlib.import_module(f"impl_{impl}.cache").Cache.step
    lines, first = inspect.getsourcelines(step)
    excerpt = find_excerpt(impl, "cache.Cache.step")
    assert excerpt.source == textwrap.dedent("".join(lines)).rstrip()
    assert excerpt.place == f"impl_{impl}/cache.py:{first}"


@pytest.mark.parametrize("definition", DEFINITIONS)
def test_setting_the_versions_level_loses_and_moves_no_line(definition):
    aligned = align(definition)
    for impl, excerpt in aligned.excerpts.items():
        column = [row.lines[impl] for row in aligned.rows]
        assert "\n".join(line.text for line in column if line) == excerpt.source


def test_only_lines_that_differ_by_more_than_a_librarys_name_stand_out(tmp_path, monkeypatch):
    versions = {
        "torch": "def f(x: Tensor):\n    y = torch.exp(x)\n    return y.sum(dim=0)",
        "flax": "def f(x: Array):\n    y = jnp.exp(x)\n    return y.sum(axis=0)",
        "numpy": "def f(x: ndarray):\n    check(x)\n    y = np.exp(x)\n    return y.sum(axis=0)",
    }
    for impl, source in versions.items():
        (tmp_path / impl).mkdir()
        (tmp_path / impl / "module.py").write_text(source)
    monkeypatch.setattr("triptych.reporting.excerpts.package_folder", lambda impl: tmp_path / impl)
    standing_out = [list(filter(row.stands_out, versions)) for row in align("module.f").rows]
    assert standing_out == [[], ["numpy"], [], ["torch"]]


def test_an_equation_is_written_both_as_mathml_and_as_text():
    equation = typeset(r"\frac{a + b_{1}}{\sqrt{d}}<2")
    assert equation.text == "(a + b_1) / √d<2"
    assert re.sub("</?mrow>", "", equation.mathml) == (
        '<math displaystyle="true"><mfrac><mi>a</mi><mo>+</mo><msub><mi>b</mi><mn>1</mn></msub>'
        "<msqrt><mi>d</mi></msqrt></mfrac><mo>&lt;</mo><mn>2</mn></math>"
    )
