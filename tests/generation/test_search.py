"""Search against transformers, which is given each input alone while we take them as a batch."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.support import run_cli
from tests.tiny_checkpoints import TEXTS, edit_json, load_reference, reference_tokens
from triptych import InputError, load, save
from triptych.models.generation.request import Request
from triptych.models.generation.search import Sampling, top
from triptych.models.generation.settings import GenerationSettings

INPUTS = [*TEXTS, "A"]
SETTINGS = [
    {},
    {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "min_length": 9, "max_length": 30},
    {"no_repeat_ngram_size": 1, "forced_bos_token_id": 5, "forced_eos_token_id": 7},
    {"num_beams": 3, "forced_bos_token_id": 5, "no_repeat_ngram_size": 3, "early_stopping": True},
    {"num_beams": 4, "length_penalty": 2.0, "min_new_tokens": 3, "max_new_tokens": 12},
    {"num_beams": 2, "length_penalty": 1.5, "early_stopping": "never", "max_length": 28},
    {"num_beams": 3, "renormalize_logits": True, "repetition_penalty": 1.5},
    {"num_beams": 3, "length_penalty": -1.0, "renormalize_logits": True, "no_repeat_ngram_size": 1},
]


def assert_same_tokens(folder, impl, settings):
    """The tiny models repeat themselves, so their own favourites serve as ends and as bans."""
    reference, tokenizer = load_reference(folder)
    loaded = load(folder, impl)
    plain = Counter(
        token for result in loaded.stream(INPUTS, no_repeat_ngram_size=1) for token in result.tokens
    )
    first, second, third, end = (token for token, _ in plain.most_common(4))
    for each in settings:
        each = each | {"bad_words_ids": [[first], [second, second]], "suppress_tokens": [third]}
        theirs = [
            reference_tokens(reference, tokenizer, text, eos_token_id=[end, second], **each)
            for text in INPUTS
        ]
        ours = loaded.stream(INPUTS, eos_token_ids=[end, second], **each)
        assert [result.tokens for result in ours] == theirs, each


@pytest.mark.parametrize("family", ["bart", "gpt2", "marian"])
def test_every_setting_gives_transformers_tokens(checkpoints, family):
    assert_same_tokens(checkpoints[family], "numpy", SETTINGS)


@pytest.mark.parametrize("impl", ["torch", "flax"])
@pytest.mark.parametrize("family", ["gpt2", "marian"])
@pytest.mark.slow
def test_the_other_caches_give_the_same_tokens(checkpoints, family, impl):
    assert_same_tokens(checkpoints[family], impl, [SETTINGS[0], SETTINGS[3]])


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_settings_are_read_from_either_file(checkpoints, tmp_path, file):
    folder = shutil.copytree(checkpoints["marian"], tmp_path / "marian")
    settings = {"num_beams": 3, "max_length": 11, "min_length": 8, "renormalize_logits": True}
    expected = [reference_tokens(*load_reference(folder), text, **settings) for text in TEXTS]
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert [result.tokens for result in load(folder, "numpy").stream(TEXTS)] == expected


@pytest.mark.parametrize("forced", [{}, {"force_bos_token_to_be_generated": True}])
def test_an_older_config_forces_only_the_tokens_that_it_names(checkpoints, tmp_path, forced):
    folder = shutil.copytree(checkpoints["bart"], tmp_path / "bart")
    (folder / "generation_config.json").unlink()
    table = json.loads((folder / "config.json").read_text())
    del table["forced_eos_token_id"]
    (folder / "config.json").write_text(json.dumps(table | forced))
    expected = reference_tokens(*load_reference(folder), TEXTS[0], max_new_tokens=4)
    assert next(load(folder, "numpy").stream(TEXTS[0], max_new_tokens=4)).tokens == expected
    assert (expected[0] == 0, expected[-1] == 2) == (bool(forced), False)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"encoder_no_repeat_ngram_size": 3}, {"encoder_no_repeat_ngram_size": 0}),
        ({"begin_suppress_tokens": [4]}, {"begin_suppress_tokens": None}),
        ({"typical_p": 0.5, "do_sample": True}, {"do_sample": False}),
        ({"num_beam_groups": 2, "num_beams": 4}, {"num_beams": 1}),
        ({"num_beams": 1000}, {"num_beams": 1}),
    ],
)
def test_an_unsupported_setting_is_saved_and_refused_until_it_is_overridden(
    checkpoints, tmp_path, theirs, ours
):
    folder = shutil.copytree(checkpoints["gpt2"], tmp_path / "gpt2")
    expected = load(folder, "numpy").generate("A child")
    edit_json(folder / "generation_config.json", **theirs)
    save(load(folder, "numpy"), tmp_path / "saved")
    saved = load(tmp_path / "saved", "numpy")
    with pytest.raises(InputError, match=next(iter(theirs))):
        saved.generate("A child")
    assert saved.generate("A child", **ours) == expected
    flags = [f"--setting={key}={value}" for key, value in ours.items()]
    run = run_cli("generate", folder, "--impl", "numpy", "--text", "A child", "--json", *flags)
    assert [run.json["text"]] == expected


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [2, 5, 0, 3]),
        ({"temperature": 0.5}, [4, 25, 0, 9]),
        ({"top_k": 2}, [0, 5, 0, 3]),
        ({"top_p": 0.6}, [0, 5, 0, 3]),
        ({"top_p": 0.6, "top_k": 2}, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_right_distribution(settings, odds):
    draws = 2000
    search = Sampling(Request([], [0], 0, draws + 1), GenerationSettings(**settings))
    for _ in range(draws):
        search.advance(np.log([[0.2, 0.5, 1e-30, 0.3]]))
    shares = np.bincount(search.result, minlength=4) / draws
    np.testing.assert_allclose(shares, np.divide(odds, sum(odds)), atol=0.035)  # 3 sigma
    assert np.array_equal(shares > 0, np.greater(odds, 0))


def test_a_sample_depends_on_the_seed_and_the_input_alone(checkpoints):
    numpy, torch = (load(checkpoints["gpt2"], impl) for impl in ("numpy", "torch"))
    samples = numpy.generate(TEXTS, top_p=0.9, seed=1)
    assert samples == [torch.generate(text, top_p=0.9, seed=1)[0] for text in TEXTS]
    assert samples != numpy.generate(TEXTS, top_p=0.9, seed=2)
    assert len(set(numpy.generate(["A"] * 3, do_sample=True))) == 3


def test_ids_may_come_padded_and_a_forced_token_can_be_switched_off(checkpoints):
    loaded, (reference, tokenizer) = (
        load(checkpoints["bart"], "numpy"),
        load_reference(checkpoints["bart"]),
    )
    settings = {"forced_eos_token_id": None, "eos_token_id": 2, "max_new_tokens": 6}
    expected = [reference_tokens(reference, tokenizer, text, **settings) for text in TEXTS]
    assert loaded.generate_tokens(loaded.tokenize(TEXTS)["src"], **settings) == expected
    with pytest.raises(InputError, match="whole token ids"):
        loaded.generate_tokens([[5.7]])


def test_top_finds_the_highest_of_many_scores():
    scores = np.random.default_rng(0).standard_normal(50_000)
    for count in (1, 8, 500):
        assert np.array_equal(top(scores, count), np.argsort(-scores)[:count])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beam": 2}, "did you mean 'num_beams'"),
        ({"typical_p": 0.5}, "typical_p = 0.5 is unsupported"),
        ({"num_beams": 0}, "num_beams should be greater than or equal to 1"),
        ({"num_beams": 2, "top_k": 5}, "sampling takes one beam"),
        ({"decoder_start_token_id": 1}, "would hide the start token"),
        ({"max_new_tokens": 96}, "max_len 96"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "exceeds"),
        ({"forced_bos_token_id": 999}, "tgt_vocab_size"),
        ({"forced_bos_token_id": 4, "suppress_tokens": [4]}, "ban them all"),
    ],
)
def test_impossible_settings_are_refused(checkpoints, settings, message):
    with pytest.raises(InputError, match=message):
        load(checkpoints["bart"], "numpy").generate(TEXTS, **settings)
