"""Task heads against transformers, from text to labels and spans, and back out by export."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.tiny_checkpoints import TEXTS, edit_json
from tests.tiny_families import save_config
from triptych import InputError, export, load, load_config, save
from triptych.models.text.labels import labelled_spans
from triptych.verify.agreement import step_error

CLASSES = {
    "sequence": transformers.AutoModelForSequenceClassification,
    "tokens": transformers.AutoModelForTokenClassification,
    "spans": transformers.AutoModelForQuestionAnswering,
    "states": transformers.AutoModel,
}
LABELS = ("O", "B-DOG", "I-DOG")
PAIRS = [("A child sleeps.", text) for text in TEXTS]
QUICK = [("bert", "sequence"), ("bert", "spans"), ("bart", "sequence"), ("mistral", "states")]
OTHERS = [
    *[(x, task) for x in ("roberta", "distilbert", "gpt2") for task in list(CLASSES)[:3]],
    *[("mistral", "sequence"), ("gpt-neox", "tokens"), ("qwen3", "tokens"), ("bart", "spans")],
]


@pytest.fixture
def with_head(checkpoints, tmp_path):
    """Gives a folder, with a tokenizer if the family's tiny model has one, and the reference."""

    def make(family, task):
        folder = tmp_path / "original"
        if family in checkpoints:
            config = transformers.AutoConfig.from_pretrained(checkpoints[family])
            shutil.copytree(checkpoints[family], folder)
        else:
            config = save_config(family, folder)
        if task != "spans":
            config.id2label, config.label2id = dict(enumerate(LABELS)), None
        config.pad_token_id = config.pad_token_id or 0
        torch.manual_seed(0)
        model = CLASSES[task].from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        model.save_pretrained(folder)
        return folder, model

    return make


def logits_of(reference, task, **inputs):
    with torch.no_grad():
        output = reference(**inputs)
    return (torch.stack(output[:2], -1) if task == "spans" else output[0]).numpy()


@pytest.mark.parametrize(
    ("family", "task"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_a_head_runs_by_default_and_is_exported(with_head, tmp_path, family, task):
    folder, reference = with_head(family, task)
    ours = load(folder, "numpy")
    assert ours.config.task_head == task
    assert ours.config.labels == (LABELS if task in ("sequence", "tokens") else ())
    ids = np.random.default_rng(0).integers(4, 20, (2, 7))
    arguments = {"src" if ours.config.has_encoder else "tgt": ids}
    if family == "bart":
        arguments = ours.tokenize(TEXTS[:1])
        ids = arguments["src"]
    expected = logits_of(reference.double(), task, input_ids=torch.tensor(ids))
    output = load(folder, "numpy", dtype="float64").model(**arguments)
    assert step_error("output", output, expected, ids < 0, ids < 0) < 1e-5

    headless = load(folder, "numpy", overrides={"task_head": "states"})
    assert headless.model(**arguments).shape == (*ids.shape, ours.config.d_model)
    for name, loaded in (("with", ours), ("without", headless)):
        save(loaded, tmp_path / f"saved {name}")
        export(tmp_path / f"saved {name}", tmp_path / name)
        tensors = [load_file(x / "model.safetensors") for x in (tmp_path / name, folder)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
        assert load(tmp_path / name, "numpy").config == ours.config


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_labels_have_the_scores_of_transformers_pipeline(with_head, problem):
    folder, _ = with_head("bert", "sequence")
    edit_json(folder / "config.json", problem_type=problem)
    theirs = transformers.pipeline("text-classification", folder.as_posix(), top_k=None)(TEXTS)
    ours = load(folder, "numpy").classify(TEXTS, batch_size=2)
    for scores, expected in zip(ours, theirs, strict=True):
        assert list(scores) == [x["label"] for x in expected]
        assert list(scores.values()) == pytest.approx([x["score"] for x in expected], abs=1e-5)


def test_an_answer_is_the_best_span_of_the_passage(with_head):
    folder, reference = with_head("bert", "spans")
    ours, tokenizer = load(folder, "numpy"), transformers.AutoTokenizer.from_pretrained(folder)
    for pair, (span,) in zip(PAIRS, ours.find_spans(PAIRS), strict=True):
        inputs = tokenizer(*pair, return_tensors="pt")
        logits = logits_of(reference, "spans", **inputs)[0]
        inside = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1]
        _, *ends = max(
            (logits[i, 0] + logits[j, 1], i, j) for i in inside for j in inside if i <= j
        )
        first, last = map(inputs.token_to_chars, ends)
        assert span.text == pair[1][first.start : last.end] == pair[1][span.start : span.end]
    with pytest.raises(InputError, match="question, passage"):
        ours.find_spans(TEXTS)
    with pytest.raises(InputError, match="needs a task_head of 'sequence'"):
        ours.classify(TEXTS)


def test_words_join_into_spans_by_their_first_tokens(checkpoints):
    text = "Two childs old dogs play snow"  # the second word has two tokens
    encoding = load(checkpoints["bert"], "numpy").tokenizer.encode(text)
    tags = ["B-DOG", "O", "B-DOG", "O", "I-DOG", "B-DOG", "O", "I-DOG", "I-DOG"]
    logits = np.eye(3)[[LABELS.index(tag) for tag in tags]]
    spans = labelled_spans(LABELS, logits, encoding, text)
    assert [(x.text, x.label) for x in spans] == [
        (x, "DOG") for x in ("childs old", "dogs", "snow")
    ]


def test_a_head_that_is_not_run_is_named(copy, caplog):
    edit_json((folder := copy("bert")) / "config.json", architectures=["BertForMultipleChoice"])
    assert load(folder, "numpy").config.task_head == "none"
    assert "leaves out the task head" in caplog.text


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "A dull film.", "NEGATIVE"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", ("Who sleeps?", TEXTS[1]), "LABEL_0"),
        ("dslim/bert-base-NER", "Zbigniew Kowalczyk left New York.", "Zbigniew Kowalczyk|New York"),
        ("distilbert/distilbert-base-cased-distilled-squad", ("Who plays?", TEXTS[0]), "Two dogs"),
    ],
)
def test_real_heads(name, text, expected, tmp_path):
    texts = [text, (text[0], TEXTS[2] * 3) if isinstance(text, tuple) else TEXTS[2] * 3]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    task = load_config(export(name, tmp_path).folder).task_head
    logits = logits_of(CLASSES[task].from_pretrained(name), task, **inputs)
    assert np.array_equal(
        logits, logits_of(CLASSES[task].from_pretrained(tmp_path), task, **inputs)
    )
    padding = inputs["attention_mask"].numpy() == 0
    for impl in ("numpy", "torch", "flax"):
        ours = load(name, impl)
        error = step_error(
            "output", np.asarray(ours.model(**ours.tokenize(texts))), logits, padding, None
        )
        print(f"{name} {impl}: {error:.1e}")
        assert error < 1e-5
        if task == "sequence":
            assert next(iter(ours.classify(texts)[0])) == expected
        else:
            assert "|".join(span.text for span in ours.find_spans(texts)[0]) == expected
