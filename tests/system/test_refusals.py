"""What cannot work is refused at once, with its true cause."""

import bz2
import gzip
import json
import shutil

import numpy as np
import pytest

import triptych
from tests.support import ROOT, TINY, run_cli
from triptych import InputError, TransformerConfig
from triptych.system import textfiles
from triptych.system.textfiles import read_lines

SAMPLE = ROOT / "tests/checkpoints/format_1"
BILLION = 10**9
HUGE = [f"num_decoder_layers={BILLION}", f"d_model={12 * BILLION}", f"d_ff={10**400}"]


@pytest.mark.parametrize("size", HUGE, ids=["layers", "width", "beyond a float"])
@pytest.mark.parametrize(
    "command",
    ["compare tiny", "report tiny", "bench tiny", "bench tiny --train", "train", "check p.py:f"],
)
def test_every_command_refuses_a_model_that_cannot_fit(tmp_path, monkeypatch, command, size):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.py").write_text("def f(*_): pass")
    run_cli(*command.split(), "--set", size).assert_refused("needs about", "B of memory")


def test_so_do_load_and_generate():
    with pytest.raises(InputError, match="needs about"):
        triptych.load("tiny", "numpy", overrides={"num_encoder_layers": BILLION})
    run = run_cli("generate", SAMPLE, "--text=a", "--impl=numpy", "--set", HUGE[0])
    run.assert_refused("needs about")


def test_a_checkpoint_that_claims_a_billion_layers_is_refused(tmp_path):
    config = shutil.copytree(SAMPLE, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_decoder_layers": BILLION}))
    run_cli("count", config.parent).assert_refused("1,000,000,00", "layers")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"compare tiny --steps {BILLION}", ["steps", "at most 1,000,000"]),
        (f"bench tiny --rounds {BILLION}", ["rounds", "at most 10,000"]),
        (f"bench tiny --set max_len={10**13} --new-tokens {10**12}", ["needs about"]),
        (f"train --set batch_tokens={BILLION}", ["batch_tokens", "16000000"]),
        ("train --set batch_tokens=9000000 --set d_ff=200000", ["lower batch_tokens"]),
    ],
)
def test_work_without_end_is_refused(tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(tmp_path)
    run_cli(*command.split()).assert_refused(*words)
    assert not list(tmp_path.iterdir())


def test_new_tokens_that_no_cache_could_hold_are_refused():
    model = triptych.load("tiny", "numpy", overrides={"max_len": 10**13})
    settings = {"decoder_start_token_id": 1}
    with pytest.raises(InputError, match=r"needs about .* lower max_new_tokens"):
        model.generate_tokens([[3]], max_new_tokens=10**12, **settings)
    # One row would fit, but with no end token all of them run to the end.
    with pytest.raises(InputError, match=r"needs about .* smaller batch_size"):
        model.generate_tokens([[3]] * 8000, batch_size=8000, max_new_tokens=10**6, **settings)


def test_a_generous_bound_costs_nothing_until_the_cache_really_grows(monkeypatch):
    model = triptych.load("tiny", "numpy", overrides={"max_len": 10**9})
    monkeypatch.setattr("triptych.system.container.memory_left", lambda: 30_000)
    monkeypatch.setattr("triptych.models.costs.needs._KERNELS", 0)
    settings = {"decoder_start_token_id": 1, "max_length": 10**9}
    [tokens] = model.generate_tokens([[3]], eos_token_id=list(range(41)), **settings)
    assert len(tokens) == 1
    # A token's keys and values take 576 bytes, so 32 more fit, and then 64 more do not.
    with pytest.raises(InputError, match=r"needs about 37.* kB"):
        model.generate_tokens([[3]], eos_token_id=2, suppress_tokens=[2], **settings)


def test_a_line_of_megabytes_is_refused_from_its_beginning(tmp_path):
    (tmp_path / "line").write_text("two dogs " * 10**6)
    run = run_cli("generate", SAMPLE, "--input", tmp_path / "line", "--impl=numpy")
    run.assert_refused("line 1 has far more tokens than the limit")


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")], ids=repr
)
def test_running_out_of_memory_is_no_disagreement(monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("triptych.verify.compare.compare", fail)
    run_cli("compare").assert_refused("not enough memory")


DEEP = 100_000
NESTED = {
    "lists.json": '{"d_ff": ' + "[" * DEEP + "]" * DEEP + "}",
    "tables.json": '{"a": ' * DEEP + "1" + "}" * DEEP,
    "lists.toml": "d_ff = " + "[" * DEEP + "]" * DEEP,
    "tables.toml": "a = " + "{a = " * DEEP + "1" + "}" * DEEP,
}


@pytest.mark.parametrize("name", NESTED)
def test_endless_nesting_is_refused(tmp_path, name):
    (tmp_path / name).write_text(NESTED[name])
    run_cli("count", tmp_path / name).assert_refused(name, "recursion")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.YML", b"d_model: 64\n", ["as TOML", "near 'd_model: 64'"]),
        ("model.txt", b'{"d_model": 64}', ["as TOML", "named .json"]),
        ("model.toml", "d_model = 64".encode("utf-16"), ["is not UTF-8"]),
        ("model.json", gzip.compress(b"{}"), ["is not UTF-8"]),
        ("model.json", b"\n", ["is empty"]),
        ("model.json", b'{\n// mine\n"d_ff": 1}', ["line 2", "near '// mine'"]),
        ("model.toml", "d_ff =\xa08".encode(), [r"near 'd_ff =\xa08'"]),
    ],
    ids=["yaml", "json", "utf-16", "gzip", "empty", "comment", "no-break space"],
)
def test_a_config_that_cannot_be_parsed_is_told_why(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    run_cli("count", tmp_path / name).assert_refused(*words)


TEXT = "für\nzwei\n"


@pytest.mark.parametrize(("name", "packer"), [("A.GZ", gzip), ("a.bz2", bz2), ("a.BZ2", bz2)])
def test_packed_lines_are_read_whatever_the_case_of_the_name(tmp_path, name, packer):
    (tmp_path / name).write_bytes(packer.compress(TEXT.encode()))
    assert list(read_lines(tmp_path / name)) == ["für", "zwei"]


NOT_LINES = {
    "is not UTF-8 at line 1": gzip.compress(TEXT.encode()),
    "save it as UTF-8": TEXT.encode("utf-16"),
    "line 1 has a NUL byte": "eins".encode("utf-16-be"),
    "line 2 has a NUL byte$": b"eins\nzwei\0\n",
    "carriage returns": b"eins\rzwei\r",
    "line 2 is over the limit": b"eins\n" + b"z" * 1001,
}


@pytest.mark.parametrize("cause", NOT_LINES)
def test_what_is_not_lines_of_text_is_refused(tmp_path, monkeypatch, cause):
    monkeypatch.setattr(textfiles, "LONGEST_LINE", 1000)
    (tmp_path / "text").write_bytes(NOT_LINES[cause])
    with pytest.raises(InputError, match=cause):
        list(read_lines(tmp_path / "text"))


def test_numpys_numbers_are_numbers():
    fields = {"d_model": np.int64(24), "dropout": np.float32(0.5), "norm_first": np.True_}
    config = TransformerConfig(**dict(TINY) | fields)
    assert config.model_dump_json() == TINY.replace(dropout=0.5, norm_first=True).model_dump_json()
    with pytest.raises(InputError, match="d_model"):
        TINY.replace(d_model=np.float64(24.5))

    # In 32 bits the FLOPs would overflow.
    narrow = triptych.count("base", batch_size=np.int32(64), src_len=np.uint8(200))
    plain = triptych.count("base", batch_size=64, src_len=200)
    assert json.dumps(narrow.to_dict()) == json.dumps(plain.to_dict())

    model = triptych.load("tiny", "numpy")
    settings = {"batch_size": 100, "num_beams": 2, "max_new_tokens": 3, "decoder_start_token_id": 1}
    expected = model.generate_tokens([[3, 4]], suppress_tokens=[5, 6], **settings)
    settings = {name: np.int8(value) for name, value in settings.items()}
    assert model.generate_tokens([[3, 4]], suppress_tokens=np.array([5, 6]), **settings) == expected
