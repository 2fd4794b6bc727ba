"""Real checkpoints against transformers. `make test-pretrained` downloads them: 7 GB."""

from functools import cache

import pytest
import torch

from tests.support import run_cli
from tests.tiny_checkpoints import TEXTS, load_reference, reference_output, reference_tokens
from triptych import count, load
from triptych.models.running.backends import IMPLEMENTATIONS, get_backend
from triptych.models.sources import resolve
from triptych.models.text_batches import teacher_forced_batch
from triptych.verify.agreement import step_error

pytestmark = pytest.mark.pretrained

# Parameters, and numbers stored.
MODELS = {
    "facebook/bart-base": (139_420_416, 139_420_416),
    "facebook/bart-large-cnn": (406_290_432, 406_290_432),
    "google-bert/bert-base-uncased": (108_891_648, 110_106_428),
    "sentence-transformers/all-MiniLM-L6-v2": (22_565_376, 22_713_728),
    "distilbert/distilgpt2": (81_912_576, 88_204_032),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (134_515_008, 134_515_008),
    "ibm-granite/granite-4.0-350m": (352_379_904, 352_379_904),
    "EleutherAI/pythia-70m": (70_426_624, 95_592_502),
    "google-t5/t5-small": (60_506_624, 60_506_880),
    "google/flan-t5-small": (76_961_152, 76_961_152),
    "FacebookAI/roberta-base": (124_055_040, 124_697_947),
    "distilbert/distilbert-base-uncased": (66_362_880, 66_985_530),
}
ARTICLES = [
    "The town's only bridge closed on Monday after inspectors found cracks in two of its piers. "
    "Drivers now face a detour of eleven miles, and the bus company has doubled its service along "
    "the river. The council says that repairs will take until spring and cost about four million "
    "pounds. Shop owners on the far bank fear that they will lose their winter trade, and have "
    "asked for a ferry to be run in the meantime.",
    "A school in the hills has begun to grow its own vegetables. Pupils planted beans and potatoes "
    "in April, and the kitchen expects to buy a third less this autumn.",
]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_counts(name):
    source = resolve(name)
    texts = list(zip(TEXTS, TEXTS[::-1], strict=True)) if source.config.type_vocab_size else TEXTS
    batch = teacher_forced_batch(source, texts)
    reference, tokenizer = load_reference(name, dtype=torch.float32)
    assert source.tokenizer.encode(ARTICLES[0] * 2).ids == tokenizer(ARTICLES[0] * 2).input_ids
    expected = reference_output(reference, batch.arguments, batch)
    assert (count(name).parameters.total, count(name).stored.total) == MODELS[name]
    for backend in map(get_backend, IMPLEMENTATIONS):
        assert backend.module().count_parameters(source.config).total == MODELS[name][0]
        with backend.running():
            model = backend.build(source.config, source.weights())
            for path, each in (("readable", model), ("tuned", backend.module().optimize(model))):
                output = backend.numpy(each(**backend.arrays(batch.arguments)))
                error = step_error("output", output, expected, batch.src_padding, batch.tgt_padding)
                print(f"{name} {backend.name} {path}: {error:.1e}")
                assert error < 1e-5


@cache
def transformers_tokens(name, texts, **settings):
    model, tokenizer = load_reference(name, dtype=torch.float32)
    return [reference_tokens(model, tokenizer, text, **settings) for text in texts]


@pytest.mark.parametrize("impl", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("facebook/bart-large-cnn", ARTICLES),
        ("distilbert/distilgpt2", TEXTS),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", TEXTS),
        ("EleutherAI/pythia-70m", TEXTS),
        ("ibm-granite/granite-4.0-350m", TEXTS[:1]),
        ("google-t5/t5-small", [f"translate English to German: {text}" for text in TEXTS]),
        ("google/flan-t5-small", [f"Summarize: {text}" for text in ARTICLES]),
    ],
)
def test_generation_matches_token_for_token(name, texts, impl):
    loaded = load(name, impl)
    other = {"num_beams": 1 if loaded.settings.num_beams > 1 else 4, "max_new_tokens": 30}
    for settings in ({}, other):
        ours = [result.tokens for result in loaded.stream(texts, **settings)]
        assert ours == transformers_tokens(name, tuple(texts), **settings)


def test_a_chat_gives_transformers_tokens_in_all_three():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "Name three rivers."
    model, tokenizer = load_reference(name, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
    run = run_cli("generate", name, "--chat", "--text", text, "--impl", "all", "--json")
    assert (run.status, run.json["tokens"]) == (0, expected)


def test_bart_is_compared_on_text_and_copies_it():
    run = run_cli("compare", "facebook/bart-base", "--text", TEXTS[0], "--json")
    assert run.status == 0
    for outcome in run.json["implementations"].values():
        assert "".join(outcome["predicted_tokens"][0]) == f"<s>{TEXTS[0]}</s>"


@pytest.mark.parametrize(
    ("name", "decided_in"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "float32"), ("EleutherAI/pythia-70m", "float64")],
)
def test_models_with_huge_activations_are_compared_token_by_token(name, decided_in):
    run = run_cli("compare", name, "--text", "The capital of France is", "--json")
    assert (run.status, run.json["dtype"]) == (0, decided_in)
