"""What is said about the code stays true of the code."""

import importlib
import inspect
import re
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import impl_numpy
import triptych
from tests.configs import COVERING, VARIANTS
from triptych.models.running.backends import IMPLEMENTATIONS, get_backend
from triptych.models.running.batches import random_batch
from triptych.page.alignment import aliases_in, align
from triptych.page.concepts import CONCEPTS, concepts_of, holds
from triptych.page.cutting import own_lines, without_dead_branches
from triptych.page.equations import typeset
from triptych.page.excerpts import find_excerpt
from triptych.page.miniature import miniature_of
from triptych.page.sizes import effects_of, parameters_of, shapes_of
from triptych.page.sources import Sources
from triptych_specs.shapes import walk_shapes

CONFIGS = [*VARIANTS.values(), *(config for config, _ in COVERING)]
each_config = pytest.mark.parametrize("config", CONFIGS)


@pytest.mark.parametrize("concept", CONCEPTS.values(), ids=CONCEPTS)
def test_whatever_a_note_quotes_is_in_the_code_above_it(concept):
    for code in concept.code:
        excerpts = align(code.name, code.only).excerpts
        assert all(excerpt.source for excerpt in excerpts.values())
        assert not code.only or excerpts != align(code.name).excerpts
        for impl, note in code.notes.items():
            assert [x for x in re.findall("`(.+?)`", note) if x not in excerpts[impl].source] == []


@each_config
def test_a_model_is_shown_the_modern_classes_that_it_is_built_from_and_no_others(config):
    modules = [module for _, module in impl_numpy.Transformer(config).named_modules()]
    built = {type(x).__name__ for x in modules}
    names = [str(code.name) for concept in concepts_of(config) for code in concept.code]
    # The logits' cap is made where it is used.
    assert set(re.findall(r"modern/\w+\.([A-Z]\w+)", " ".join(names))) - {"SoftCap"} <= built
    assert Sources(config).undescribed(concepts_of(config)) == []


def test_a_part_that_no_concept_shows_is_named():
    llama = triptych.load_config("modern")
    assert Sources(llama.replace(attention_sinks=True)).undescribed(concepts_of(llama)) == ["Sinks"]


def shown_to(config):
    sources = Sources(config)
    return [
        (code, x)
        for c in concepts_of(config)
        for code, x in zip(c.code, sources.of(c), strict=True)
    ]


def test_a_llama_is_shown_no_branch_of_a_part_that_it_lacks():
    def source(config):
        return "".join(
            x.source for _, aligned in shown_to(config) for x in aligned.excerpts.values()
        )

    llama = triptych.load_config("modern", rotary_scaling="llama3", num_decoder_layers=1)
    plain = source(llama)
    for word in (
        "self.cap",
        "sinks",
        "self.window",
        "cross_attention",
        "self.types",
        "normed_q",
        "yarn",
        "is_long=True",
    ):
        assert word not in plain
    assert "slowed" in plain
    assert "self.cap(scores)" in source(llama.replace(attention_cap=2.0))


@pytest.mark.parametrize(
    "config",
    [pytest.param(x, marks=[pytest.mark.slow] * (n not in (0, 4))) for n, x in enumerate(CONFIGS)],
)
def test_what_is_left_of_the_code_still_computes_the_model(config, monkeypatch):
    def outputs():
        for backend in map(get_backend, ("torch", "numpy")):
            yield backend.numpy(backend.build(config, weights)(**backend.arrays(batch.arguments)))

    weights, batch = triptych.init_weights(config), random_batch(config, 2, 7, 5)
    before = list(outputs())
    for code, aligned in shown_to(config):
        assert all(excerpt.source for excerpt in aligned.excerpts.values()), code.name
        for impl in aligned.excerpts.keys() & {"torch", "numpy"} if not code.only else ():
            excerpt, defined = aligned.excerpts[impl], {}
            module = importlib.import_module(excerpt.file.removesuffix(".py").replace("/", "."))
            exec(excerpt.source, vars(module), defined)
            value = defined.get(code.owner)
            owner = getattr(module, code.owner, None)
            for key, x in (vars(value) if inspect.isclass(value) else defined).items():
                if (
                    inspect.isfunction(x)
                    and "__class__" not in x.__code__.co_freevars
                    and "super" not in x.__code__.co_names
                ):
                    monkeypatch.setattr(owner if inspect.isclass(owner) else module, key, x)
    assert all(map(np.array_equal, outputs(), before))


SOURCE = """\
def f(
    x,
):
    \"\"\"Of all the branches.\"\"\"
    # Why it is doubled.
    if config.doubles:
        x = 2 * x
    elif x:
        x = 3 * x  # unless it is doubled
    y = g(x if config.doubles else -x)
    return y"""


def test_a_condition_is_settled_only_if_every_layer_agrees():
    on, off = ({"config": SimpleNamespace(doubles=x)} for x in (True, False))
    assert without_dead_branches(SOURCE, [on, off]) == SOURCE
    assert without_dead_branches(SOURCE, [off]).splitlines()[3:] == [
        "    if x:",
        "        x = 3 * x  # unless it is doubled",
        "    y = g(-x)",
        "    return y",
    ]


def test_an_ideas_own_lines_stand_under_their_functions_name():
    assert own_lines(SOURCE, "return") == "def f(...):\n    return y"
    assert own_lines(SOURCE, "3|return").endswith("doubled\n    ...\n    return y")


def test_a_models_own_figures_say_what_an_idea_saves():
    llama = triptych.load_config("modern")
    cache = next(effects_of(CONCEPTS["grouped-queries"], llama))
    # 4 layers of 2,048 keys and values of 32 numbers, in 2 heads and not 6.
    assert cache.endswith("2,048 tokens is 3 times smaller here: 4.19 MB against 12.6 MB.")
    [cache] = effects_of(CONCEPTS["window"], llama.replace(window=512, window_pattern="wf"))
    assert "1.6 times smaller" in cache


@each_config
@pytest.mark.slow
def test_a_concepts_steps_shapes_and_parameters_are_those_of_the_model_that_runs(config):
    model = impl_numpy.Transformer.from_weights(config, triptych.init_weights(config))
    trace = model.trace(**random_batch(config, 2, 7, 5).arguments)
    for part, count in vars(impl_numpy.count_parameters(config)).items():
        holders = (concept for concept in concepts_of(config) if concept.part == part)
        assert sum(parameters_of(concept, config).total for concept in holders) == count
    for concept in concepts_of(config):
        assert concept.equations
        assert all(x.endswith(".") for x in effects_of(concept, config))
        assert not all(holds(code.folded, config) for code in concept.code)
        assert all(hasattr(config, name) for name in concept.settings)
        own = {step: x for step, x in trace.items() if concept.covers(step, config)}
        assert any(re.fullmatch(concept.steps or ".*", step) for step in own), concept.name
        ends = {label: end for label, end, _ in concept.shapes}
        for row in shapes_of(concept, config, walk_shapes(config, 2, 7, 5)):
            shapes = {x.shape for step, x in own.items() if step.endswith(ends[row.label])}
            assert set(map(tuple, row.shapes.values())) == shapes


@each_config
def test_the_small_model_that_is_trained_has_the_same_parts(config):
    parts, small = ({x.name for x in concepts_of(c)} for c in (config, miniature_of(config)))
    assert small == parts - {"task-heads"}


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
    assert {"HIGHEST", "Mask", "Scores", "PerQuery", "PerKey"} <= set(names)
    assert "States" not in names


@pytest.mark.parametrize("impl", IMPLEMENTATIONS)
def test_an_excerpt_is_the_source_that_python_runs(impl):
    step = importlib.import_module(f"impl_{impl}.cache").Cache.step
    lines, first = inspect.getsourcelines(step)
    excerpt = find_excerpt(impl, "cache.Cache.step")
    assert excerpt.source == textwrap.dedent("".join(lines)).rstrip()
    assert excerpt.place == f"impl_{impl}/cache.py:{first}"


@pytest.mark.parametrize("concept", CONCEPTS.values(), ids=CONCEPTS)
def test_setting_the_versions_level_loses_and_moves_no_line(concept):
    for aligned in (align(code.name, code.only) for code in concept.code):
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
