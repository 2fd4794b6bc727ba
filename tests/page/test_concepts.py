"""What is said about the code stays true of the code."""

import importlib
import inspect
import re
import textwrap

import pytest

import impl_numpy
import triptych
from tests.configs import COVERING, VARIANTS
from triptych.models.running.backends import IMPLEMENTATIONS
from triptych.models.running.batches import random_batch
from triptych.page.alignment import aliases_in, align
from triptych.page.concepts import CONCEPTS, concepts_of, facts_of, holds
from triptych.page.equations import typeset
from triptych.page.excerpts import find_excerpt
from triptych.page.miniature import miniature_of
from triptych.page.sizes import parameters_of, shapes_of
from triptych_specs.shapes import walk_shapes

CONFIGS = [*VARIANTS.values(), *(config for config, _ in COVERING)]
each_config = pytest.mark.parametrize("config", CONFIGS)


@pytest.mark.parametrize("concept", CONCEPTS.values(), ids=CONCEPTS)
def test_whatever_a_note_quotes_is_in_the_code_above_it(concept):
    for code in concept.code:
        excerpts = align(code.name).excerpts
        for impl, note in code.notes.items():
            assert [x for x in re.findall("`(.+?)`", note) if x not in excerpts[impl].source] == []


@each_config
def test_a_model_is_shown_the_modern_classes_that_it_is_built_from_and_no_others(config):
    modules = [module for _, module in impl_numpy.Transformer(config).named_modules()]
    built = {type(x).__name__ for x in modules if type(x).__module__ == "impl_numpy.modern"}
    names = [str(code.name) for concept in concepts_of(config) for code in concept.code]
    assert set(re.findall(r"modern\.([A-Z]\w+)", " ".join(names))) == built


@each_config
def test_a_concepts_steps_shapes_and_parameters_are_those_of_the_model_that_runs(config):
    model = impl_numpy.Transformer.from_weights(config, triptych.init_weights(config))
    trace, facts = model.trace(**random_batch(config, 2, 7, 5).arguments), facts_of(config)
    counted = impl_numpy.count_parameters(config)
    for concept in concepts_of(config):
        assert concept.equations
        assert not all(holds(code.folded, facts) for code in concept.code)
        assert set(concept.settings) <= set(facts)
        assert any(re.fullmatch(concept.steps or ".*", step) for step in trace)
        assert parameters_of(concept, config).total == vars(counted).get(concept.part, 0)
        ends = {label: end for label, end, _ in concept.shapes}
        for row in shapes_of(concept, walk_shapes(config, 2, 7, 5)):
            shapes = {x.shape for step, x in trace.items() if step.endswith(ends[row.label])}
            assert set(map(tuple, row.shapes.values())) == shapes


@each_config
def test_the_small_model_that_is_trained_has_the_same_parts(config):
    parts, small = ({x.name for x in concepts_of(c)} for c in (config, miniature_of(config)))
    assert parts <= small <= parts | {"window", "experts"}  # which a pattern may start too late for


def test_a_model_is_shown_only_the_equations_that_are_true_of_it():
    def equations(config):
        return " ".join(typeset(x.tex).text for c in concepts_of(config) for x in c.equations)

    llama = triptych.load_config("modern")
    t5 = llama.replace(positions="relative", attention_scale=1.0)
    for text in ("LayerNorm(x)", "PE(pos)", "b_1", "b_O", "√d_model", "Encoder(src)"):
        assert text in equations(VARIANTS["paper"])
        assert text not in equations(llama)
    assert "√d_head" in equations(llama)
    assert "√d_head" not in equations(t5)


def test_the_short_names_that_code_uses_are_defined_beside_it():
    lines = aliases_in([align("attention.scaled_dot_product_attention")])["flax"]
    names = [line.text.split(" = ")[0] for line in lines]
    assert names == ["HIGHEST", "Mask", "Scores", "PerQuery", "PerKey"]


@pytest.mark.parametrize("impl", IMPLEMENTATIONS)
def test_an_excerpt_is_the_source_that_python_runs(impl):
    step = importlib.import_module(f"impl_{impl}.cache").Cache.step
    lines, first = inspect.getsourcelines(step)
    excerpt = find_excerpt(impl, "cache.Cache.step")
    assert excerpt.source == textwrap.dedent("".join(lines)).rstrip()
    assert excerpt.place == f"impl_{impl}/cache.py:{first}"


@pytest.mark.parametrize("concept", CONCEPTS.values(), ids=CONCEPTS)
def test_setting_the_versions_level_loses_and_moves_no_line(concept):
    for aligned in (align(code.name) for code in concept.code):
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
    monkeypatch.setattr("triptych.page.excerpts.package_folder", lambda impl: tmp_path / impl)
    standing_out = [list(filter(row.stands_out, versions)) for row in align("module.f").rows]
    assert standing_out == [[], ["numpy"], [], ["torch"]]


def test_an_equation_is_written_both_as_mathml_and_as_text():
    equation = typeset(r"\frac{a + b_{1}}{\sqrt{d}}<2")
    assert equation.text == "(a + b_1) / √d<2"
    assert re.sub("</?mrow>|<mspace.*?</mspace>", "", equation.mathml) == (
        '<math displaystyle="true"><mfrac><mi>a</mi><mo>+</mo><msub><mi>b</mi><mn>1</mn></msub>'
        "<msqrt><mi>d</mi></msqrt></mfrac><mo>&lt;</mo><mn>2</mn></math>"
    )
