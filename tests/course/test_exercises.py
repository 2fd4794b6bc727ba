"""A blank or a wrong answer never passes, a right one does, and no work is lost."""

import inspect
import re

import pytest

import triptych
from tests.course import answers
from tests.support import run_cli
from triptych.course.exercises.folder import MODULES
from triptych.page.concepts import CONCEPTS

PACKAGES = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy"}
SLOW = pytest.mark.slow


def answered(folder, framework="numpy", **edits):
    """The stubs, with the answers written in. An edit is what to replace in one, and with what."""
    triptych.exercises(folder, framework)
    for name, module in MODULES.items():
        stub, answer = (folder / f"{module}.py").read_text(), inspect.getsource(vars(answers)[name])
        assert answer.partition("\n")[0] in stub
        if name in edits:
            assert edits[name][0] in answer
            answer = answer.replace(*edits[name])
        imports = stub.partition("\n\ndef ")[0]
        (folder / f"{module}.py").write_text(
            f"{imports}import {PACKAGES[framework]} as xp\n{answer}"
        )
    return folder


def marks_of(folder, *names, **options):
    return {x.exercise: x for x in triptych.mark(folder, *names, **options).marks}


def alone(folder, answer, framework="numpy"):
    """Only this exercise is edited, in a folder of its own."""
    name, *edit = answer
    return marks_of(answered(folder, framework, **{name: edit}), name)[name]


@pytest.mark.parametrize(
    "framework", ["numpy", pytest.param("torch", marks=SLOW), pytest.param("jax", marks=SLOW)]
)
def test_right_answers_pass(framework, tmp_path):
    run = run_cli("mark", answered(tmp_path, framework), "--time-limit", 300)
    assert (run.status, run.out.splitlines()[0]) == (0, "15 of 15 right."), run.out


@SLOW
def test_right_answers_of_another_make_pass_as_windows_saves_them(tmp_path):
    bodies = {
        "softmax": "(scores - scores.logsumexp(-1, keepdim=True)).exp()",
        "future_mask": "~torch.ones(queries, keys, dtype=bool).tril(keys - queries)",
        "attention": "F.scaled_dot_product_attention("
        "*(x.transpose(1, 2) for x in (query, key, value)), ~mask).transpose(1, 2)",
        "sinusoids": "torch.view_as_real(1j * torch.exp(-1j * positions[:, None] "
        "* torch.exp(-9.210340372 * torch.arange(0, d_model, 2) / d_model))).flatten(1)",
        "layer_norm": "F.layer_norm(x, gain.shape, gain, bias, eps)",
        "rms_norm": "F.rms_norm(x.double(), gain.shape, gain.double(), eps).requires_grad_()",
    }
    for file in triptych.exercises(tmp_path, "torch"):
        body = bodies.get(file.stem[5:])
        text = file.read_text().replace("raise NotImplementedError", f"return {body}")
        text = text.replace("import torch", "import torch\nimport torch.nn.functional as F")
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    marks = triptych.mark(tmp_path, *bodies, time_limit=300)
    assert marks.ok, marks


def test_no_blank_passes(tmp_path):
    assert "Wrote 15 blanks" in run_cli("exercises", tmp_path / "new folder").out
    run = run_cli("mark", tmp_path / "new folder", "--json")
    assert (run.status, run.json["ok"]) == (1, False)
    assert [(x["status"], x["message"]) for x in run.json["marks"]] == [("blank", "")] * 15


def test_work_is_never_overwritten_and_only_what_is_missing_is_written(tmp_path):
    before = {file: file.read_bytes() for file in answered(tmp_path, "torch").iterdir()}
    (lost := tmp_path / "ex05_sinusoids.py").unlink()
    assert run_cli("exercises", tmp_path, "--json").json["written"] == [str(lost)]
    assert "import torch" in lost.read_text()
    run_cli("exercises", tmp_path, "--framework", "jax").assert_refused("in torch")
    assert [file for file, text in before.items() if file.read_bytes() != text] == [lost]


def test_each_stub_names_a_lesson(tmp_path):
    for file in triptych.exercises(tmp_path)[1:]:
        assert re.search("triptych show (.*)`", file.read_text())[1] in CONCEPTS


def test_bad_input_is_refused(tmp_path):
    run_cli("mark", tmp_path).assert_refused("triptych exercises")
    run_cli("exercises", tmp_path / "a", "--framework", "mlx").assert_refused("mlx")
    assert not list(tmp_path.iterdir())
    triptych.exercises(tmp_path)
    run_cli("mark", tmp_path, "softmx").assert_refused("did you mean 'softmax'")
    run_cli("mark", tmp_path, "--time-limit", 0).assert_refused("time_limit")


# The exercise, what is replaced in its answer and with what, and what the mark must say.
SLIPS = [
    ("softmax", " - xp.amax(scores, -1)[..., None]", "", "near 1000, its result holds NaN"),
    ("softmax", "xp.amax(scores, -1)[..., None]", "scores.max()", "far apart"),
    ("softmax", "exp.sum(-1)[..., None]", "exp.sum(0)", "a batch, its error"),
    ("future_mask", " > ", " <= ", "16 of its 16 entries are wrong"),
    ("future_mask", "keys - queries, keys", "queries", "queries=1 and keys=5"),
    ("attention", " / query.shape[-1] ** 0.5", "", "no hidden key, its error.*line 8,"),
    ("attention", " * ~mask", "", "sees no key, its error"),
    ("attention", "-1e30", "-xp.inf", "sees no key, its result holds NaN"),
    ("attention", "xp.where(mask, -1e30, scores)", "scores - 1e4 * mask", "huge scores"),
    ("attention", "xp.where(mask, -1e30, scores)", "scores", "padding, its error"),
    (
        "attention",
        "    weights =",
        "    mask = mask[:, :1] if mask.ndim > 2 else mask; weights =",
        "each head",
    ),
    ("attention", "    weights =", "    mask = mask[:, :, :, :]; weights =", "alone, it raises"),
    ("attention", "/ query.shape[-1] ** 0.5", ".clip(-60, 60) / 8**0.5", "about 100"),
    ("sinusoids", "positions[:, None]", "(positions[0] + xp.arange(5))[:, None]", "30"),
    ("feed_forward", "0, None", "0, 6", "one large token"),
    ("encoder_layer", "    x = x + m", "    eps = 0.01; x = x + m", "eps=0.1"),
    ("encoder_layer", "    x = x + m", "    d_head = x.shape[-1] // 4; x = x + m", "8 heads"),
    ("rotate", "positions[:, None, None]", "(positions[0] + xp.arange(5))[:, None, None]", "30"),
    ("gated_feed_forward", "gate / (1", "gate.clip(None, 7) / (1", "one large token"),
    ("grouped_attention", "    heads, p", "    base = 50; heads, p", "8 for keys"),
    (
        "cached_decoder",
        "start + xp.arange(ids.shape[1])",
        "(start + xp.arange(ids.shape[1])) % 48",
        "59",
    ),
    ("attention", "->bqhd", "->bhqd", r"shape \(2, 3, 5, 8\), and not \(2, 5, 3, 8\)"),
    ("multi_head_attention", "-1, d_head)", "d_head, -1).swapaxes(2, 3)", "four heads"),
    ("multi_head_attention", 'weights["output"]', 'weights["output"].T', "one head"),
    ("sinusoids", "], -1)", "], -2)", "another order"),
    ("sinusoids", "positions[:, None]", "xp.arange(len(positions))[:, None]", r"positions \[30"),
    (
        "layer_norm",
        ".mean(-1)[..., None]\n    return",
        ".sum(-1)[..., None] / 63\n    return",
        "error",
    ),
    ("layer_norm", "variance + eps)", "variance + 1e-5)", "as small as"),
    ("layer_norm", "(centred**2).mean(-1)", "((x**2).mean(-1) - x.mean(-1) ** 2)", "mean of 100"),
    ("feed_forward", ' + weights["output"]["bias"]', "", "one offset for each feature"),
    ("encoder_layer", "x + feed_forward", "feed_forward", "its error"),
    ("rms_norm", " + eps)", ") + eps * 0", "error"),
    ("rotate", "a * cos - b * sin, a * sin + b", "a * cos + b * sin, -a * sin + b", "error"),
    ("rotate", "base **", "10000 **", "a base of 50"),
    ("gated_feed_forward", "gate, hidden =", "hidden, gate =", "its error"),
    ("mixture_of_experts", "shares / shares.sum(-1)[..., None]", "shares", "2 of 4.*line 1[01],"),
    ("grouped_attention", "// (query.shape[2] // key.shape[2])", "% key.shape[2]", "2 for keys"),
    ("decoder", 'rms_norm(x, weights["norm"], eps)', "x", "one layer"),
    ("cached_decoder", "start + xp.arange", "xp.arange", "single ids.*line 2[0-3],"),
    ("cached_decoder", "key.shape[1])", "key.shape[1]) & (start == 0)", "59 ids"),
    ("cached_decoder", '["output"], cache', '["output"]', "must return the logits and the cache"),
]


@SLOW
@pytest.mark.parametrize("slip", SLIPS, ids=lambda slip: f"{slip[0]}: {slip[2]}")
def test_a_usual_slip_fails_and_is_described(slip, tmp_path):
    mark = alone(tmp_path, slip[:3])
    print(mark.message)
    assert mark.status == "wrong" and re.search(slip[3], mark.message)


@SLOW
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_line_of_a_slip_is_found_in_any_framework(framework, tmp_path):
    mark = alone(tmp_path, ("rms_norm", "(x * x).mean", "(x * x).sum"), framework)
    print(mark.message)
    assert "at line 6," in mark.message


def test_answers_that_misbehave_get_clear_messages(tmp_path):
    recomputes = """import ex14_decoder
    cache = ids if cache is None else xp.hstack([cache, ids])
    return ex14_decoder.decoder(cache, weights, d_head, base, eps)[:, -ids.shape[1] :], cache"""
    folder = answered(
        tmp_path,
        softmax=("exp =", "print('[red]\\x1b[2J', scores.shape); exp ="),
        multi_head_attention=("inputs =", "import impl_numpy.attention; inputs ="),
        sinusoids=("angles =", "angles = = "),
        layer_norm=(
            "centred = x - x.mean(-1)[..., None]",
            "x -= x.mean(-1)[..., None]; centred = x",
        ),
        feed_forward=("return ", "_ = "),
        mixture_of_experts=('"router"', '"gate"'),
        cached_decoder=('cache = cache or {"length": 0}', recomputes),
    )
    marks = triptych.mark(folder)
    said = {x.exercise: x.message for x in marks.marks if x.status != "right"}
    expected = {
        "multi_head_attention": "imports impl_numpy.* in ex04_multi_head_attention.py, line 7",
        "sinusoids": "SyntaxError in ex05_sinusoids.py, line 6: invalid syntax",
        "layer_norm": "changes an argument in place",
        "feed_forward": "returns NoneType",
        "encoder_layer": "imports impl_numpy",
        "mixture_of_experts": "KeyError in ex12_mixture_of_experts.py, line 8: 'gate'",
        "cached_decoder": "to see that it is read",
    }
    assert said.keys() == expected.keys()
    assert not [said[name] for name, words in expected.items() if not re.search(words, said[name])]
    assert "8 of 15 right. Next: ex04" in str(marks)
    assert "printed: [red]\\x1b[2J (64,)" in str(marks)


@SLOW
@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("while True: print(1)", "stopped", "still running in ex02_future_mask.py, line 6"),
        ("import os; os._exit(0)", "stopped", "It ended Python"),
        ("raise SystemExit(0)", "wrong", "raises SystemExit"),
        ("input()", "wrong", "raises EOFError"),
    ],
)
def test_an_answer_that_never_returns_does_not_pass(code, status, words, tmp_path):
    folder = answered(tmp_path, future_mask=("return ", f"{code}\n    return "))
    first, second, third = marks_of(
        folder, "softmax", "future_mask", "rotate", time_limit=3
    ).values()
    assert (first.status, second.status) == ("right", status) and words in second.message
    assert third.status == "right"


@SLOW
@pytest.mark.parametrize("at_import", [False, True])
def test_an_endless_loop_is_waited_for_once_and_every_exercise_is_marked(at_import, tmp_path):
    loop = "while True: pass\n"
    edit = ("def ", f"{loop}def ") if at_import else ("exp =", f"{loop}    exp =")
    own = ("softmax(x @", "(lambda s: xp.exp(s) / xp.exp(s).sum(-1)[..., None])(x @")
    marks = marks_of(answered(tmp_path, softmax=edit, mixture_of_experts=own), time_limit=3)
    assert [name for name, x in marks.items() if x.status == "stopped"] == ["softmax"]
    assert marks["decoder"].message == "It needs ex01_softmax.py first."
    assert marks["rotate"].status == "right"
    assert marks["mixture_of_experts"].status == ("blank" if at_import else "right")


def test_an_exercise_is_named_by_its_name_its_number_or_its_file(tmp_path):
    triptych.exercises(tmp_path, "NumPy")
    marks = marks_of(
        tmp_path / "ex01_softmax.py", "10", "ex03", "05", "RMS-norm", "ex14_decoder.py"
    )
    assert [*marks] == ["softmax", "rotate", "attention", "sinusoids", "rms_norm", "decoder"]


@SLOW
def test_a_missing_file_and_a_blank_that_is_called_are_named(tmp_path):
    (answered(tmp_path) / "ex01_softmax.py").unlink()
    triptych.exercises(tmp_path)
    (tmp_path / "ex05_sinusoids.py").unlink()
    marks = marks_of(tmp_path, "ex03_attention.py", "sinusoids").values()
    said = [(x.status, x.message) for x in marks]
    assert said == [("blank", "It needs ex01_softmax.py first."), ("blank", "The file is missing.")]
