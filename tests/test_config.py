import json

import pytest

from tests.support import TINY, run_cli
from triptych import InputError, TransformerConfig, load_config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d_modle": 8}, r"unknown key 'd_modle' \(did you mean 'd_model'\?\)"),
        ({"num_heads": 5}, "num_heads 5 does not divide d_model 24"),
        ({"d_model": 9, "num_heads": 3}, "d_model 9 is odd"),
        ({"tgt_pad_id": 41}, "tgt_pad_id 41 is outside the vocabulary"),
        ({"tie_embeddings": "all"}, "src_vocab_size is 37 and tgt_vocab_size is 41"),
        ({"src_vocab_size": None}, "src_vocab_size is required"),
        ({"num_encoder_layers": 0, "num_decoder_layers": 0}, "both 0"),
        ({"d_ff": True}, "d_ff should be a valid integer, not True"),
        ({"d_ff": "8"}, "d_ff should be a valid integer, not '8'"),
        ({"dropout": 1.0}, "dropout should be less than 1"),
        ({"layer_norm_eps": float("nan")}, "layer_norm_eps should be a finite number"),
        ({"activation": "tanh"}, "'gelu_tanh' or 'silu', not 'tanh'"),
    ],
)
def test_a_bad_config_is_refused_in_one_line(changes, message):
    with pytest.raises(InputError, match=message) as error:
        TINY.replace(**changes)
    assert "\n" not in str(error.value)


def test_a_config_is_frozen_and_hashable():
    assert len({TINY, TINY.replace(), TINY.replace(d_ff=8)}) == 2
    with pytest.raises(ValueError, match="frozen"):
        TINY.d_ff = 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_saved_on_windows_read_like_any_other(tmp_path, encoding, newline):
    fields = {"src_vocab_size": 9, "num_decoder_layers": 0, "src_pad_id": None}
    texts = {
        "a.toml": '# größe\nsrc_vocab_size = 9\nnum_decoder_layers = 0\nsrc_pad_id = "none"\n',
        "a.json": json.dumps(fields, indent=1),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        assert load_config(tmp_path / name) == TransformerConfig(**fields)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.toml", "d_model = 8".encode("utf-16"), "not UTF-8"),
        ("a.toml", b"d_model: 8", "line 1"),
        ("a.json", b"[1]", "keys and values"),
        ("a.json", b'{"d_ff": 1, "d_ff": 2}', "'d_ff' is given twice"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    run_cli("count", tmp_path / name).assert_refused(name, words)


def test_set_reads_values_as_people_type_them():
    flags = ["d_ff=1_000", "dropout=0", "norm_first=True", "src_pad_id=none", "activation=gelu"]
    flags += ["tie_embeddings=none", "layer_norm_eps = 1e-6"]
    run = run_cli("count", "tiny", "--json", *(f"--set={flag}" for flag in flags))
    expected = TINY.replace(
        d_ff=1000,
        dropout=0,
        norm_first=True,
        src_pad_id=None,
        activation="gelu",
        layer_norm_eps=1e-6,
    )
    assert TransformerConfig(**run.json["config"]) == expected


def test_a_presets_name_wins_over_a_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    assert load_config("tiny") == TINY
    run_cli("count", "./tiny").assert_refused("has no config.json")


def test_bad_arguments_are_one_line_of_plain_text():
    run_cli("count", "tiny", "--set", "d_ff").assert_refused("key=value")
    run_cli("count", "tiny", "--batch-size", "x").assert_refused("--batch-size")
    run_cli("count", "./[red]\x1b[2J\n.toml").assert_refused(r"[red]\x1b[2J\n.toml")
