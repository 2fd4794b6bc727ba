"""`triptych check`, and ports that behave badly."""

import os
import sys
import textwrap

import pytest

import impl_numpy
import triptych
from tests.support import ROOT, run_cli

RIGHT = "impl_numpy.Transformer.from_weights(config, weights)(src, tgt)"
SAVED = ROOT / "tests" / "checkpoints" / "format_1"


@pytest.fixture
def write(tmp_path):
    def write(body, top=""):
        path = tmp_path / "my_port.py"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        path.write_text(
            f"import impl_numpy\n{top}\ndef forward(config, weights, src, tgt):\n{body}"
        )
        return f"{path}:forward"

    return write


def test_a_port_may_import_siblings_print_and_change_its_arguments(write, tmp_path, capfd):
    (tmp_path / "my_sibling.py").write_text("print('imported')")
    body = f"""
        output = {RIGHT}
        print("called")
        os.write(1, b"written")
        src[:] = tgt[:] = 1
        for weight in weights.values():
            weight *= 0
        weights.clear()
        return output
    """
    run = run_cli("check", write(body, "import os, my_sibling"), "--json")
    assert (run.status, run.json["ok"], run.json["first_divergence"]) == (0, True, None)
    assert run.err.count("called") == 1
    assert capfd.readouterr().out == ""
    assert "my_sibling" not in sys.modules
    assert str(tmp_path) not in sys.path


def test_a_port_may_treat_standard_output_as_the_file_it_usually_is(capfd):
    def forward(config, weights, src, tgt):
        sys.stdout.reconfigure(line_buffering=True)
        sys.stdout.buffer.write(b"bytes")
        os.write(sys.stdout.fileno(), b"more")
        return impl_numpy.Transformer.from_weights(config, weights)(src, tgt)

    assert triptych.check(forward).ok
    assert capfd.readouterr().out == ""


def test_a_difference_exits_1_until_the_config_allows_for_it(write):
    port = write(f"config = config.replace(activation='silu')\nreturn {RIGHT}")
    run = run_cli("check", port, "--json")
    assert (run.status, run.json["first_divergence"]) == (1, "output")
    assert [(c["id"], c["kind"]) for c in run.json["causes"]] == [("activation", "choice")]
    assert run_cli("check", port, "--set", "activation=silu").status == 0


def test_a_crash_shows_their_traceback_and_not_ours(write):
    run = run_cli("check", write("return 1 / 0"), "--json")
    run.assert_refused("ZeroDivisionError")
    assert 'my_port.py", line 4' in run.err
    assert "triptych/verify/check" not in run.err
    assert run.out == ""


def test_a_traceback_cannot_drive_the_terminal(write):
    run = run_cli("check", write("raise ValueError(chr(27) + '[2J' + chr(13) + 'gone')"))
    assert run.err.count(r"\x1b[2J\rgone") == 2
    assert not {"\x1b", "\r"} & set(run.err)


@pytest.mark.parametrize(
    ("body", "top", "words"),
    [
        ("raise SystemExit(0)", "", ["exit(0)"]),
        ("pass", "import sys; sys.exit()", ["importing", "exit(None)"]),
        ("pass", "def broken(:", ["SyntaxError"]),
        ("pass", "", ["must be an array, not NoneType"]),
        (f"return {RIGHT}[:, -1]", "", ["(5, 41)", "(5, 7, 41)"]),
        (f"return {RIGHT}.argmax(-1)", "", ["floating-point"]),
        (f"return {{'logits': {RIGHT}}}", "", ["without 'output'"]),
        (f"return dict.fromkeys(['output', 'decodr'], {RIGHT})", "", ["'decodr'", "'decoder'"]),
        (f"return dict.fromkeys(['output', 'decoder'], {RIGHT})", "", ["(5, 7, 24)"]),
        ("weights['encoder.norm.weight']", "", ["--set final_norm=true"]),
        ("weights['output.weights']", "", ["did you mean 'output.weight'"]),
        (f"assert src.shape == tgt.shape\nreturn {RIGHT}", "", ["AssertionError"]),
    ],
)
def test_a_port_that_cannot_be_checked_is_refused(write, body, top, words):
    run_cli("check", write(body, top)).assert_refused(*words)


def test_a_bad_target_is_refused(write, tmp_path):
    port = write("pass")
    run_cli("check", port.replace(":forward", ":foward")).assert_refused("did you mean 'forward'")
    run_cli("check", port.removesuffix(":forward")).assert_refused("FILE.py:NAME")
    run_cli("check", f"{tmp_path}/absent.py:forward").assert_refused("no such file")
    with pytest.raises(triptych.InputError, match="must be a function"):
        triptych.check("my_port.py")


def test_a_checkpoints_weights_are_said_to_go_unused(write):
    run = run_cli("check", write(f"return {RIGHT}"), "--model", str(SAVED), "--json")
    assert run.status == 0
    assert "the port ran on random weights" in run.json["notes"][-1]


def test_a_model_is_checked_from_the_command_line(tmp_path):
    path = tmp_path / "my_model.py"
    path.write_text(
        "from tests.check.zoo import Reader\n"
        "model = Reader()\n"
        "def run(model, src, tgt): return model(src)\n"
    )
    run = run_cli("check", f"{path}:Reader", "--details")
    assert run.status == 0
    assert run.out.startswith("Your model agrees")
    assert "words.weight" in run.out
    run = run_cli("check", f"{path}:model", "--call", "run", "--set", "activation=gelu", "--json")
    assert (run.status, run.json["settings"]) == (1, {"activation": "relu"})
    run_cli("check", f"{path}:run", "--call", "run").assert_refused("--call is for a model")
