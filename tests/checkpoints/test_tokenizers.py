"""Tokenizers as they are published give transformers' ids, and still do once we have saved them."""

import copy as copying
import json
import pickle
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from tests.support import run_cli
from tests.tiny_checkpoints import TEXTS, edit_json, load_reference, reference_tokens
from triptych import InputError, load, save
from triptych.models.sources import resolve
from triptych.models.text.tokenization import JsonTokenizer
from triptych.training.subwords import END_ID, SMALLEST_VOCABULARY, train_tokenizer

ODD_TEXTS = [*TEXTS, ">>deu<< Größe 雪", "A </s> child [PAD] <pad> <Q>", "A CHILD , sleeps ."]


def without_tokenizer_json(folder):
    (folder / "tokenizer.json").unlink()


def with_added_tokens(folder):
    without_tokenizer_json(folder)
    size = len(json.loads((folder / "vocab.json").read_text()))
    (folder / "added_tokens.json").write_text(json.dumps({"<Q>": size}))


def with_settings(**settings):
    def change(folder):
        without_tokenizer_json(folder)
        edit_json(folder / "tokenizer_config.json", **settings)

    return change


def with_padding_and_truncation(folder):
    padding = {"strategy": {"Fixed": 40}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", padding=padding, truncation=truncation)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bart", None),
        ("bart", without_tokenizer_json),
        ("bart", with_settings(split_special_tokens=True)),
        ("bert", with_padding_and_truncation),
        ("bert", with_settings(do_lower_case=False, clean_up_tokenization_spaces=True)),
        ("bert", with_settings(tokenizer_class="BertJapaneseTokenizer", truncation_side="left")),
        ("bert", with_settings(tokenizer_class="DistilBertTokenizer", truncation_side="left")),
        ("gpt2", with_added_tokens),
        ("gpt2", with_settings(add_prefix_space=True, add_bos_token=True)),
        ("marian", None),
    ],
)
def test_ids_and_text_match(copy, tmp_path, family, change):
    folder = copy(family)
    if change:
        change(folder)
    theirs, loaded = AutoTokenizer.from_pretrained(folder), load(folder, "numpy")
    save(loaded, tmp_path / "saved")
    save(load(tmp_path / "saved", "numpy"), tmp_path / "again")
    for ours in (loaded.tokenizer, load(tmp_path / "again", "numpy").tokenizer):
        for text in ODD_TEXTS:
            ids = theirs(text).input_ids
            assert ours.encode(text).ids == ids
            assert ours.encode_target(text) == theirs(text_target=text).input_ids
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
            assert all(ours.piece(token, target) for token in ids for target in (False, True))
        pair = theirs(*TEXTS[:2], truncation=True, max_length=9)
        encoding = ours.encode(*TEXTS[:2], limit=9)
        assert encoding.ids == pair.input_ids
        assert encoding.types == pair.get("token_type_ids", [0] * 9)


def test_mistrals_mended_pattern_is_used_if_the_settings_ask_for_it(tmp_path):
    pieces = ["a", "B", "aB", *map(str, range(10, 100_010))]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "B")])
    tokenizer = tokenizers.Tokenizer(model)  # transformers mends only large ones
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "fix_mistral_regex": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    ids = resolve(tmp_path, need_weights=False).tokenizer.encode("aB").ids
    assert ids == [pieces.index("a"), pieces.index("B")]


def test_a_marian_folder_of_format_1_has_no_tokenizer_settings(checkpoints, tmp_path):
    loaded = load(checkpoints["marian"], "numpy")
    save(loaded, tmp_path / "saved")
    kept = {"config.json", "model.safetensors", "source.spm", "target.spm", "vocab.json"}
    for path in (tmp_path / "saved").iterdir():
        if path.name not in kept:
            path.unlink()
    assert load(tmp_path / "saved", "numpy").generate(TEXTS) == loaded.generate(TEXTS)


@pytest.mark.slow
def test_transformers_is_imported_for_published_text_only_and_its_models_never(
    checkpoints, tmp_path
):
    save(load(checkpoints["gpt2"], "numpy"), tmp_path / "saved")
    program = """if True:
        import re, sys, triptych
        published, saved = sys.argv[1:]
        triptych.count(published)
        loaded = triptych.load(published, "numpy")
        loaded.generate_tokens([[1, 2]])
        triptych.load(saved, "numpy").generate("A child")
        assert "transformers" not in sys.modules
        loaded.generate("A child")
        models = r"transformers\\.models\\.(?!auto)\\w+\\.modeling"
        assert not [name for name in sys.modules if re.match(models, name)]
    """
    command = [sys.executable, "-c", program, checkpoints["gpt2"], tmp_path / "saved"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_settings(auto_map={"AutoTokenizer": ["code.Mine", None]}), "custom code"),
        (lambda x: [(x / name).unlink() for name in ("tokenizer.json", "merges.txt")], "merges"),
        (lambda x: (x / "tokenizer_config.json").write_text("{"), "tokenizer_config.json"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_stops_text_but_not_ids(copy, change, words):
    folder = copy("gpt2")
    change(folder)
    loaded = load(folder, "numpy")
    assert loaded.generate_tokens([[1, 2]])[0]
    with pytest.raises(InputError, match=words):
        loaded.generate("A child")


@pytest.mark.parametrize("family", ["gpt2", "marian"])
def test_a_loaded_model_can_be_copied_and_pickled(checkpoints, family):
    loaded = load(checkpoints[family], "numpy")
    expected = loaded.generate(TEXTS)
    for twin in (copying.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert twin.generate(TEXTS) == expected


def test_tokenize_cuts_if_asked_or_at_a_sentence_models_own_limit(copy, tmp_path):
    folder, texts = copy("bert"), ["a child " * 30, "a child " * 60]
    plain = load(folder, "numpy")
    with pytest.raises(InputError, match="text 2 has 122 tokens"):
        plain.tokenize(texts)
    expected = AutoTokenizer.from_pretrained(folder)(texts[1], truncation=True, max_length=96)
    assert plain.tokenize(texts, truncate=True)["src"][1].tolist() == expected.input_ids

    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    save(load(folder, "numpy"), tmp_path / "saved")
    for loaded in (load(folder, "numpy"), load(tmp_path / "saved", "numpy")):
        assert loaded.tokenize(texts)["src"].shape == (2, 20)
        assert loaded.tokenize(texts[0], truncate=False)["src"].shape == (1, 62)


def test_a_huge_line_is_refused_or_cut_without_being_tokenized_whole(checkpoints, monkeypatch):
    loaded, text = load(checkpoints["gpt2"], "numpy"), "A child sleeps. " * 700_000
    lengths, encode = [], loaded.tokenizer.encode
    monkeypatch.setattr(loaded.tokenizer, "encode", lambda x: lengths.append(len(x)) or encode(x))
    for refusing in (loaded.generate, loaded.tokenize):
        with pytest.raises(InputError, match="1 has far more"):
            refusing(text)
    assert loaded.generate(text, truncate=True) == loaded.generate(text[-4000:], truncate=True)
    assert max(lengths) <= len(text) / 100


def test_a_literal_pad_token_is_seen_as_transformers_sees_it(checkpoints):
    text, loaded = "A <pad> child </s> sleeps", load(checkpoints["bart"], "numpy")
    expected = reference_tokens(*load_reference(checkpoints["bart"]), text)
    assert next(loaded.stream([text, TEXTS[2]])).tokens == expected
    assert not loaded.tokenize(text)["src_padding"].any()
    like_roberta = load(checkpoints["bart"], "numpy", overrides={"positions_skip_padding": True})
    with pytest.raises(InputError, match="holds the pad token"):
        like_roberta.tokenize(text)


def test_in_our_own_runs_a_literal_end_token_is_text_as_in_training():
    tokenizer = JsonTokenizer(train_tokenizer(["a"], SMALLEST_VOCABULARY))
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        ids = each.encode("a </s> <pad>").ids
        assert (ids.index(END_ID), each.decode(ids)) == (len(ids) - 1, "a </s> <pad>")


def test_a_tokenizers_files_may_start_with_a_byte_order_mark(copy):
    folder = copy("gpt2")
    generate = ("generate", folder, "--impl", "numpy", "--text", TEXTS[0], "--json")
    expected = run_cli(*generate).json
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert run_cli(*generate).json == expected
