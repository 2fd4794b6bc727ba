"""The examples, and the Python in the README and the docs, run as they stand."""

import re
import runpy
import sys
import textwrap

import pytest

import triptych
from tests.support import ROOT, run_cli
from triptych.course.exercises.folder import MODULES
from triptych.course.experiments import EXPERIMENTS, run_experiment

PAGES = ["README.md", *(f"docs/{page}.md" for page in ("architecture", "config", "checkpoints"))]
PAGES += ["docs/generation.md", "docs/porting.md", "docs/learn.md"]
_HUB_ID = re.compile(r'"(facebook|distilbert|google-bert|HuggingFaceTB|sentence-transformers)/')


def case(name, code):
    marks = [pytest.mark.pretrained] if _HUB_ID.search(code) else []
    marks += [pytest.mark.slow] if "triptych.train(" in code else []
    return pytest.param(name, code, id=name, marks=marks)


# What each example must print, as a regular expression.
PRINTS = {
    "check_function.py": r"1 mistake.*attention-scale",
    "check_stock_flax.py": r"correct Transformer.*activation='gelu_tanh'",
    "check_stock_torch.py": r"\AYour model is a correct Transformer",
    "check_tutorial.py": r"1 mistake.*layer-norm-variance",
    "diff_a_port.py": r"do not agree.*jnp\.tile",
    "exercises.py": r"1 mistake.*future-mask",
    "explain_a_count.py": r"base has 63,082,496 parameters.*\n - \w",
    "generate_in_numpy.py": r"to learn it from the language itself.*4 beams: \w.*sampled: \w",
    **{f"llama_{x}.py": r"\AThe capital of France is Paris\." for x in ("torch", "flax", "numpy")},
    "look_inside.py": r"later key\.\n\[\[1\. +0\. +0\. ",
    "move_between_frameworks.py": r"All \d+ tensors arrived unchanged",
    "same_weights.py": r"\A(\w+ against NumPy: \d\.\de-(0[6-9]|1\d)\n){2}\Z",
    "sentence_similarity.py": r"0\.55  Puppies.*-0\.10  The bank",
    "train_in_both_frameworks.py": r"\['forty-two ninety-seven'\]",
}
EXAMPLES = [case(path.name, path.read_text()) for path in sorted(ROOT.glob("examples/*.py"))]
SNIPPETS = [
    case(f"{page}-{index}", code)
    for page in PAGES
    for index, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
]


@pytest.mark.parametrize(("name", "code"), EXAMPLES)
def test_an_example_prints_what_it_sets_out_to_show(name, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.search(PRINTS[name], capsys.readouterr().out, re.S)


@pytest.mark.parametrize(("name", "code"), SNIPPETS)
def test_a_snippet_prints_what_its_comments_say(name, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile(code, name, "exec"), {})
    promised = re.findall(r"^print\(.*\)\s+# (.*)$", code, re.M)
    assert capsys.readouterr().out.splitlines() == promised != []


@pytest.mark.parametrize(
    ("number", "cause", "wrong", "right"),
    [
        (0, "future-mask", "k=2", "k=1"),
        (1, "attention-scale", "(-1, -2)", "(-1, -2) / np.sqrt(query.shape[-1])"),
        (2, "layer-norm-variance", "ddof=1", "ddof=0"),
        (3, "rotary", "+ b * sin, b * cos -", "- b * sin, b * cos +"),
    ],
)
def test_a_planted_bug_is_named_until_it_is_mended(number, cause, wrong, right, tmp_path):
    page, code = ((ROOT / name).read_text() for name in ("docs/learn.md", "examples/exercises.py"))
    command = re.findall(r"triptych check examples/exercises.py:(.*)", page)[number].split()

    def mark(name, text):
        (tmp_path / name).write_text(text)
        return run_cli("check", f"{tmp_path / name}:{command[0]}", *command[1:], "--json")

    assert [found["id"] for found in mark("attempt.py", code).json["causes"]] == [cause]
    assert mark("answer.py", code.replace(wrong, right)).status == 0


def test_the_readme_quotes_the_three_implementations_as_they_are():
    readme = (ROOT / "README.md").read_text()
    quotes = re.findall(r"^# (impl_\w+/\w+\.py)\n((?:\w.*\n)+)", readme, re.M)
    assert len(quotes) == 3
    for file, lines in quotes:
        assert textwrap.indent(lines, "    ") in (ROOT / file).read_text()


def test_the_reference_is_complete_and_current():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(ROOT / "docs/reference.py"))["page"](), "run `make reference`"
    for name in triptych.__all__:
        assert getattr(triptych, name).__doc__ and f"\n### {name}\n" in page


def test_the_learning_path_leads_through_every_lesson_and_every_exercise():
    page = (ROOT / "docs/learn.md").read_text(encoding="utf-8")
    columns = zip(*re.findall(r"^\| (`.*?) \| .*? \|(.*)\|$", page, re.M), strict=True)
    lessons, exercises = (re.findall(r"`(.*?)`", " ".join(column)) for column in columns)
    assert (set(lessons), exercises) == (set(EXPERIMENTS), list(MODULES))


def test_the_learning_path_quotes_an_experiment_as_it_runs():
    assert str(run_experiment("attention")) in (ROOT / "docs/learn.md").read_text(encoding="utf-8")


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in anchors, f"{page.name}: {link}#{anchor}"
