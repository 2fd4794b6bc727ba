import gzip
import io
import itertools
import json

import pytest

import impl_torch
from tests.support import run_cli
from tests.tiny_checkpoints import TEXTS
from triptych import load

LINES = [TEXTS[2], "", TEXTS[1], "  ", "A\u2028child\x0c", TEXTS[0]]
CONTENT = "".join(f"{line}\n" for line in LINES).encode()


@pytest.fixture
def generate(checkpoints, tmp_path, monkeypatch):
    def generate(content, *flags, via="in.txt", family="gpt2"):
        if via == "stdin":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        else:
            (tmp_path / via).write_bytes(content)
            flags += ("--input", tmp_path / via)
        return run_cli("generate", checkpoints[family], "--impl", "numpy", *flags)

    return generate


@pytest.mark.parametrize(
    ("content", "via"),
    [
        (CONTENT, "stdin"),
        (b"\xef\xbb\xbf" + CONTENT.replace(b"\n", b"\r\n"), "in.txt"),
        (gzip.compress(CONTENT[:-1], mtime=0), "in.txt.gz"),
    ],
    ids=["stdin", "windows", "gzip"],
)
def test_each_line_gives_what_it_gives_alone_in_order(checkpoints, generate, content, via):
    loaded = load(checkpoints["gpt2"], "numpy")
    alone = [next(loaded.stream(line)) for line in LINES]
    run = generate(content, "--json", "--batch-size", 3, via=via)
    results = [json.loads(line) for line in run.out.splitlines()]
    assert [(x["text"], x["tokens"]) for x in results] == [(x.text, x.tokens) for x in alone]
    assert [bool(x["tokens"]) for x in results] == [True, False, True, False, True, True]
    assert len(generate(content, via=via).out.splitlines()) == len(LINES)


def test_results_stream_from_an_endless_input(checkpoints):
    numbers = itertools.count()
    texts = (f"A child {number}" for number in numbers)
    results = load(checkpoints["gpt2"], "numpy").stream(texts, batch_size=4, max_new_tokens=1)
    assert len(list(itertools.islice(results, 100))) == 100
    assert next(numbers) <= 100 + 8 * 4


@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_an_over_long_line_is_reported_by_number_and_cut_only_if_asked(generate, family):
    content = b"A child\n\n" + b"z" * 200 + b"\n"
    from_file = generate(content, family=family)
    from_file.assert_refused("line 3 has 20", "max_len", "--truncate")
    assert from_file.out == ""
    from_pipe = generate(content, via="stdin", family=family)
    from_pipe.assert_refused("line 3")
    assert len(from_pipe.out.splitlines()) == 2
    cut = generate(content, "--truncate", family=family)
    assert (cut.status, len(cut.out.splitlines())) == (0, 3)
    assert "line 3 was too long" in cut.err


def test_a_cut_source_keeps_its_closing_token(checkpoints):
    ids = load(checkpoints["bart"], "numpy").tokenizer.encode("z" * 200).cut(96)
    assert (len(ids), ids[0], ids[-1]) == (96, 0, 2)


def test_bad_input_is_named(generate, checkpoints):
    generate("A child\nGröße\n".encode("cp1252")).assert_refused("not UTF-8 at line 2, byte 3")
    generate(b"A child\rTwo dogs\r").assert_refused("carriage returns and no newline")
    generate("A child".encode("utf-16-le")).assert_refused("not UTF-8", "NUL byte")
    generate(b"A child\nTwo\0dogs\n").assert_refused("not UTF-8", "line 2")
    generate(CONTENT, "--impl", "pytorch").assert_refused("did you mean 'torch'")
    run_cli("generate", checkpoints["gpt2"], "--input", "absent.txt").assert_refused("absent.txt")
    run_cli("generate", "tiny", "--text", "A").assert_refused("no tokenizer")


def test_all_three_side_by_side_exit_1_if_they_differ(generate, monkeypatch):
    run = generate(b"A child\n", "--impl", "all")
    assert run.status == 0
    assert run.out.split()[:3] == ["PyTorch", "Flax", "NumPy"]
    step = impl_torch.cache.Cache.step
    monkeypatch.setattr(impl_torch.cache.Cache, "step", lambda *arguments: -step(*arguments))
    run = generate(b"A child\n", "--impl", "all", "--json")
    assert (run.status, run.json["ok"]) == (1, False)
