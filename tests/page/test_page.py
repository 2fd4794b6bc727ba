"""The page as a document. test_browser.py has what only a browser can tell."""

import copy
import json
import re
import shutil
import tomllib

import numpy as np
import pytest
import torch

import impl_torch.cache
import impl_torch.layers
import triptych
from tests.page.support import MARKUP, NAME, TEXT, decode_weights, parse, read_page, rows_of
from tests.support import ROOT, run_cli
from tests.tiny_checkpoints import load_reference
from triptych.page.evidence import largest_error
from triptych.page.grids import attention_maps
from triptych.page.miniature import train_miniature

PAPER = "masks positions attention feed-forward norms layers model counting cache"
AGREEING = dict.fromkeys(PAPER.split(), "✓✓✓") | {"training-step": "✓✓"}


@pytest.fixture(scope="module")
def trained():
    config = triptych.load_config("tiny").replace(num_decoder_layers=0)
    return train_miniature(config, 0, "cpu", lambda message: None)


@pytest.fixture
def _trained_once(monkeypatch, trained):
    """For tests about something else: Flax takes seconds to compile each training step."""
    monkeypatch.setattr("triptych.page.writing.train_miniature", lambda *_: trained)


trained_once = pytest.mark.usefixtures("_trained_once")


def marks(page):
    """For each concept, a tick or a cross for each implementation."""
    return {
        article.attributes["id"]: "".join(re.findall("[✓✗]", article.text))
        for article in page.all("article")
    }


def test_every_concept_has_equations_three_sources_notes_and_a_measurement(page):
    assert marks(page) == AGREEING
    for article in page.all("article"):
        assert article.all("math")
        assert article.one("h3").one("a").attributes["href"] == f"#{article.attributes['id']}"
        for source in (x for x in article.all(".source") if x.all("code")):
            file, first = source.one(".place").text.split(":")
            line = (ROOT / file).read_text().splitlines()[int(first) - 1]
            assert source.all("code")[0].text.partition("(")[0] == line.strip().partition("(")[0]
        assert article.one(".experiment").all("td")


def test_the_figure_under_a_concept_is_the_worst_that_compare_measured_for_it(page, full_report):
    outcomes = full_report.comparison.implementations.values()
    for outcome, shown in zip(
        outcomes, page.one("#feed-forward").one(".findings").all("b"), strict=True
    ):
        inside = [x for x in outcome.errors if "feed_forward" in x and "norm" not in x]
        worst = max(outcome.errors[step] for step in inside)
        assert float(shown.text.split()[1]) == pytest.approx(worst, rel=0.05)


def test_the_page_says_where_the_error_is_largest(full_report):
    comparison = copy.deepcopy(full_report.comparison)
    comparison.implementations["flax"].errors["decoder.layers.1.feed_forward.hidden"] = 0.5
    assert largest_error(comparison).startswith(
        "The error is largest in Flax, at the feed-forward of decoder layer 1"
    )


def test_the_page_refers_to_nothing_outside_itself(page):
    ids = {f"#{element.attributes.get('id')}" for element in page.walk()}
    for element in page.walk():
        assert "src" not in element.attributes
        assert element.attributes.get("href", "data:,") in {*ids, "data:,"}
    assert not re.search(r"@import|url\((?!#)", page.one("style").text)


def test_users_words_stay_text(page):
    assert len(page.all("script")) == 1
    assert not page.all("img")
    assert page.one("q").text == TEXT
    assert page.one("h1").text.endswith(NAME)
    assert MARKUP in page.one("#speed").text
    assert NAME in page.one("#training").text


def test_in_a_notebook_its_comparison_is_tables_and_its_name_as_text(full_report):
    assert ["masks", "equal", "equal", "equal", ""] in rows_of(full_report.comparison)
    document = parse(full_report.comparison._repr_html_())
    assert NAME in document.text
    assert not document.all("img")


def test_the_bytes_of_a_chinese_character_are_labelled_with_the_character(page):
    labels = [cell.text for cell in page.all(".maps")[0].one("thead").all("th")]
    assert labels[:4] == ["<s>", "猫 1/3", "猫 2/3", "猫 3/3"]
    assert "\N{REPLACEMENT CHARACTER}" not in page.text


def test_the_mask_grids_are_padding_future_and_either(page):
    padding, future, combined = (
        np.array([x.attributes["class"] == "hidden" for x in grid.all("td")]).reshape(7, 7)
        for grid in page.one(".masks").all("tbody")
    )
    assert padding.tolist() == [[False] * 5 + [True] * 2] * 7
    assert np.array_equal(future, np.triu(np.ones((7, 7)), k=1))
    assert np.array_equal(combined, padding | future)


def test_the_attention_maps_are_those_of_transformers(page, checkpoints):
    model, tokenizer = load_reference(checkpoints["bart"], attn_implementation="eager")
    with torch.no_grad():
        output = model(**tokenizer(TEXT, return_tensors="pt"), output_attentions=True)
    kinds = output.encoder_attentions, output.decoder_attentions, output.cross_attentions
    for maps, layers in zip(page.all(".maps"), kinds, strict=True):
        weights = decode_weights(maps.attributes["data-levels"])
        assert weights == pytest.approx(torch.cat(layers).numpy().ravel(), rel=1e-3, abs=0)


def test_the_maps_of_a_long_text_in_a_large_model_are_cut_to_fit():
    layer = np.broadcast_to(0.001, (32, 1000, 1000))
    weights = {f"decoder.layers.{n}.self_attention.weights": layer for n in range(48)}
    [maps] = attention_maps(weights, {"decoder": ["token"] * 1000})
    assert maps.is_cut
    assert 2e6 < len(maps.encoded) < 4e6


def test_the_diagram_and_the_table_are_this_models(page, checkpoints):
    model, tokenizer = load_reference(checkpoints["bart"])
    length, vocabulary = len(tokenizer(TEXT).input_ids), len(tokenizer)
    shapes = [shape.text for shape in page.one(".flow").all(".shape")]
    assert {f"[1, 4, {length}, {length}]", f"[1, {length}, 40]"} < set(shapes)
    assert shapes[-1] == f"[1, {length}, {vocabulary}]"
    assert page.one(".total").words.endswith(f"{model.num_parameters():,}")


@trained_once
@pytest.mark.slow
def test_a_bare_config_gets_a_page_without_speed_or_training(tmp_path):
    run = run_cli("report", "tiny", "-o", tmp_path / "[b].html")
    assert run.status == 0
    assert "[b].html" in run.out.replace("\n", "")
    page = read_page(tmp_path / "[b].html")
    assert marks(page) == AGREEING
    assert not page.all("#speed") + page.all("#training")
    assert "the patterns mean nothing" in page.text
    assert [path.name for path in tmp_path.iterdir()] == ["[b].html"]


@trained_once
def test_an_encoder_has_one_kind_of_attention_no_future_mask_and_no_cache(tmp_path):
    overrides = {"num_decoder_layers": 0}
    page = read_page(triptych.report("tiny", tmp_path / "page.html", overrides=overrides).path)
    assert len(page.all(".maps")) == len(page.one(".masks").all("table")) == 1
    assert "cache" not in marks(page)


@trained_once
def test_a_modern_decoder_gets_its_own_parts_and_their_numbers(tmp_path):
    overrides = {"num_decoder_layers": 1, "tgt_vocab_size": 50, "window": 9}
    page = read_page(triptych.report("modern", tmp_path / "page.html", overrides=overrides).path)
    modern = ["rms-norm", "rotary", "grouped-queries", "window", "gated-feed-forward"]
    assert marks(page) == AGREEING | dict.fromkeys(modern, "✓✓✓")
    assert len(page.all(".maps")) == 1
    assert "[batch, queries, heads, d_head] [3, 9, 6, 32]" in page.one("#attention").words
    assert f"3·d·dff{3 * 192 * 512:,}" in page.one("#feed-forward").words
    assert "the window hid nothing" in page.one("#window").words


@pytest.mark.slow
@trained_once
def test_a_hybrid_model_has_maps_for_its_attention_and_says_why_it_has_no_others(tmp_path):
    mixers = {"mixer_pattern": "da", "attention_gate": True, "qk_norm": True}
    experts = {"num_experts": 4, "d_expert": 32, "d_shared_expert": 32, "shared_expert_gate": True}
    overrides = mixers | experts | {"d_model": 48, "tgt_vocab_size": 100}
    result = triptych.report("modern", tmp_path / "page.html", overrides=overrides, dtype="float64")
    page = read_page(result.path)
    assert result.ok
    assert {"delta-rule", "output-gate", "routing", "shared-expert"} < marks(page).keys()
    assert page.one(".maps").attributes["data-layers"] == "[1, 3]"
    assert "no map for layers 0, 2." in page.one("#maps").words
    assert "times smaller here" in page.one("#delta-rule").one(".effects").words
    assert "cannot yet describe" not in page.text


@pytest.mark.slow
def test_a_fault_in_one_optimiser_is_found_in_the_training_step_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", lambda self: None)
    result = triptych.report("tiny", tmp_path / "page.html")
    assert not result.ok
    assert marks(read_page(result.path)) == AGREEING | {"training-step": "✗✗"}


@trained_once
@pytest.mark.slow
def test_a_fault_in_one_cache_is_found_there_alone(tmp_path, monkeypatch):
    step = impl_torch.cache.Cache.step
    monkeypatch.setattr(impl_torch.cache.Cache, "step", lambda *args: step(*args) * 1.001)
    run = run_cli("report", "tiny", "-o", tmp_path / "page.html", "--json")
    assert (run.status, run.json["ok"]) == (1, False)
    page = read_page(tmp_path / "page.html")
    assert marks(page) == AGREEING | {"cache": "✗✓✓"}
    assert "They disagree" in page.one("header").text


@trained_once
def test_nan_is_reported_where_it_starts_and_still_drawn(tmp_path, monkeypatch):
    monkeypatch.setitem(impl_torch.layers.ACTIVATIONS, "relu", torch.sqrt)
    page = read_page(triptych.report("tiny", tmp_path / "page.html").path)
    assert "first differs at encoder.layers.0.feed_forward.activation" in page.one("header").words
    assert (marks(page)["positions"], marks(page)["feed-forward"]) == ("✓✓✓", "✗✓✓")
    chart = page.one("#agreement").one(".chart")
    assert "∞" in [label.text for label in chart.all("text")]
    assert "PyTorch, output: not finite" in [note.text for note in chart.all("title")]


@trained_once
def test_an_earlier_report_is_replaced(tmp_path, full_report):
    path = shutil.copy(full_report.path, tmp_path / "page.html")
    assert read_page(triptych.report("tiny", path).path).one("h1").text == "tiny"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-o", "missing/page.html"], ["missing", "not a folder"]),
        (["-o", "folder.html"], ["folder.html", "is a folder"]),
        (["-o", "mine.json"], ["mine.json", ".html"]),
        (["-o", "index.html"], ["index.html would be lost"]),
        (["--text", "Hello"], ["no tokenizer"]),
        (["--benchmarks", "mine.json"], ["mine.json", "benchmark"]),
        (["--training", "mine.json"], ["mine.json", "line 1"]),
        (["--training", "folder.html"], ["metrics.jsonl"]),
    ],
)
def test_bad_input_is_refused_before_any_model_runs(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.html").mkdir()
    mine = "<title>My notes · Triptych</title>Written by <code>triptych report</code> on Monday"
    before = {"mine.json": json.dumps({"d_model": 8}), "index.html": "<!doctype html>" + mine}
    for name, text in before.items():
        (tmp_path / name).write_text(text)
    run = run_cli("report", "tiny", *arguments)
    run.assert_refused(*words)
    assert "Running" not in run.err
    assert {name: (tmp_path / name).read_text() for name in before} == before


def test_every_file_of_the_page_is_installed_with_the_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = [*settings["tool"]["setuptools"]["package-data"]["*"], "*.py", "*.pyc"]
    files = filter(lambda path: path.is_file(), (ROOT / "triptych" / "page").rglob("*"))
    assert [file for file in files if not any(map(file.match, patterns))] == []


@pytest.mark.pretrained
def test_bart_base_agrees_and_stays_under_5_mb_with_a_long_text(tmp_path):
    text = "The cat sat on the mat because it was tired. 猫很累。" * 4
    result = triptych.report("facebook/bart-base", tmp_path / "page.html", text=text)
    assert result.ok
    assert "Only the first 64 tokens" in read_page(result.path).words
    assert result.path.stat().st_size < 5_000_000
