import gzip

import pytest

from tests.training.support import assert_same_run
from triptych.models.text.tokenization import JsonTokenizer
from triptych.training.corpus import Corpus, PairCounts, encode_corpus, read_corpus
from triptych.training.subwords import END_ID, SMALLEST_VOCABULARY, train_tokenizer
from triptych.training.toy import toy_corpora
from triptych_specs.errors import InputError

BYTES_ONLY = JsonTokenizer(train_tokenizer(["a"], SMALLEST_VOCABULARY))


def read_lines(path):
    return read_corpus(path, path).sources


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain", "für\n\nzwei\n".encode()),
        ("no last newline", "für\n\nzwei".encode()),
        ("windows", "\ufefffür\r\n\r\nzwei\r\n".encode()),
        ("packed.gz", gzip.compress("\ufefffür\r\n\nzwei".encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bom_crlf_gzip_and_a_missing_last_newline_change_nothing(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_lines(tmp_path / name) == ["für", "", "zwei"]


def test_blank_lines_at_the_end_of_one_file_change_nothing(tmp_path):
    (tmp_path / "de").write_text("eins\nzwei\n\n  \n")
    (tmp_path / "en").write_text("one\ntwo")
    corpus = read_corpus(tmp_path / "de", tmp_path / "en")
    assert (corpus.sources, corpus.targets) == (["eins", "zwei"], ["one", "two"])


def test_only_a_newline_ends_a_line(tmp_path):
    line = "a\rb\x0bc\x0cd\x1ce\x85f\u2028g\u2029h"
    (tmp_path / "text").write_bytes(f"{line}\n\nnext\n".encode())
    assert read_lines(tmp_path / "text") == [line, "", "next"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("latin", b"\xef\xbb\xbfeins\nzwei\nf\xfcnf\n", "is not UTF-8 at line 3, byte 2"),
        ("plain.gz", b"eins\n", "Not a gzipped file"),
        ("cut.gz", gzip.compress(b"eins\n" * 99)[:-9], "ended before"),
    ],
    ids=["latin-1", "not gzip", "cut off"],
)
def test_an_unreadable_file_is_refused_with_the_place(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_lines(tmp_path / name)


def test_empty_and_over_long_pairs_are_skipped_and_counted():
    # With the prefix space and the end token, four letters are six tokens.
    corpus = Corpus("", ["abcd", "", "a", "abcde", "a", "b"], ["A", "B", " \t", "D", "ABCDE", "F"])
    encoded = encode_corpus(corpus, BYTES_ONLY, longest=6)
    assert encoded.counts == PairCounts(kept=2, empty=2, too_long=2)
    assert (encoded.text.sources, encoded.text.targets) == (["abcd", "b"], ["A", "F"])
    assert [*map(BYTES_ONLY.decode, encoded.targets)] == ["A", "F"]


def test_a_line_of_megabytes_is_skipped_without_being_tokenized(project, unbroken):
    for name, extra in (("src", "zwei drei " * 10**6), ("tgt", "two")):
        (project.path / name).write_text("\n".join([extra, *project.lines[name]]), "utf-8")
    assert project.train().json["training_pairs"] == {"kept": 50, "empty": 0, "too_long": 1}
    assert_same_run(project.path / "run", unbroken)  # so it has not shaped the subwords either


def test_any_text_survives_the_tokenizer_even_the_names_of_special_tokens():
    text = 'Zoë\'s  "猫" </s> <pad> 🙂.'
    [ids] = encode_corpus(Corpus("", [text], [text]), BYTES_ONLY, longest=99).targets
    assert BYTES_ONLY.decode(ids) == text
    assert [token for token in ids if token <= END_ID] == [END_ID] == ids[-1:]


def test_the_toy_task_validates_on_pairs_that_it_does_not_train_on():
    training, validation = toy_corpora()
    assert len(validation.sources) == 200
    assert not set(training.sources) & set(validation.sources)


def test_a_token_that_is_one_space_is_shown_as_a_space():
    assert [BYTES_ONLY.piece(token) for token in BYTES_ONLY.encode("a b").ids] == [*" a b", "</s>"]
