import subprocess
import sys

import pytest

import triptych
from tests.page.support import parse
from tests.support import ROOT, run_cli
from triptych.page.concepts import CONCEPTS


def shown(monkeypatch, concept, width):
    monkeypatch.setenv("COLUMNS", str(width))
    run = run_cli("show", concept)
    assert run.status == 0
    assert max(map(len, run.out.splitlines())) <= width
    return run.out


def test_a_wide_terminal_has_the_three_level_with_each_other(monkeypatch):
    lines = shown(monkeypatch, "attention", 180).splitlines()
    assert [x.count("def masked_softmax") for x in lines if "def masked_softmax" in x] == [3]


def test_a_narrow_terminal_stacks_them(monkeypatch):
    lines = shown(monkeypatch, "attention", 80).splitlines()
    assert [x.count("def masked_softmax") for x in lines if "def masked_softmax" in x] == [1, 1, 1]


@pytest.mark.parametrize("concept", ["attention", "cache", "training-step", "rotary"])
def test_wrapping_loses_no_character_of_the_source(monkeypatch, concept):
    printed = "".join(shown(monkeypatch, concept, 50).split())
    for implementation in run_cli("show", concept, "--json").json["implementations"].values():
        for excerpt in implementation["code"]:
            assert excerpt["source"].partition("(")[0] in (ROOT / excerpt["file"]).read_text()
            assert "".join(excerpt["source"].split()) in printed


def test_an_unknown_concept_is_refused_with_the_nearest_and_the_others():
    run_cli("show", "atention").assert_refused("did you mean 'attention'", *CONCEPTS)


def test_the_start_of_a_name_is_enough_and_numpy_says_why_it_has_no_training_step():
    versions = run_cli("show", "training", "--json").json["implementations"]
    assert [bool(x["code"]) for x in versions.values()] == [True, True, False]
    assert "no gradients" in versions["numpy"]["note"]


def test_without_a_name_every_concept_is_listed():
    firsts = [line.split()[0] for line in run_cli("show").out.splitlines()[2:] if line[0] != " "]
    assert firsts == list(CONCEPTS) == list(run_cli("show", "--json").json["concepts"])


def test_the_names_that_people_use_are_understood():
    names = {"RoPE": "rotary", "gqa": "grouped-queries", "moe": "experts", "kv cache": "cache"}
    for name, concept in (names | {"mla": "latent-attention"}).items():
        assert triptych.show(name).concept.name == concept
    every = [name for x in CONCEPTS.values() for name in (x.name, *x.aliases)]
    assert len(set(every)) == len(every)


def test_an_idea_is_shown_in_its_own_lines_with_its_problem_and_its_experiment():
    lesson = run_cli("show", "gqa", "--json").json
    for implementation in lesson["implementations"].values():
        source = "\n".join(excerpt["source"] for excerpt in implementation["code"])
        assert ("kv_heads" in source, "group" in source, "rotary" in source) == (True, True, False)
        assert len(source.splitlines()) < 16
    printed = " ".join(str(triptych.show("gqa")).split())
    assert lesson["problem"] in printed
    assert printed.endswith(lesson["experiment"]["sentence"])


def test_a_notebook_gets_three_columns():
    table = parse(triptych.show("feed_forward")._repr_html_()).all("table")[0]
    assert [cell.text for cell in table.all("th")] == ["PyTorch", "Flax", "NumPy"]
    assert "class FeedForward(nnx.Module):" in [cell.text for cell in table.all("td")]


def test_showing_imports_no_framework():
    code = "import sys, triptych; print(triptych.show('cache')); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"torch", b"jax"} & set(output.splitlines()[-1].split())
