"""Chat templates, and text that is printed while it is generated."""

import io
import shutil
import sys

import pytest
import torch

from tests.support import run_cli
from tests.tiny_checkpoints import TEXTS, edit_json, load_reference
from triptych import InputError, load, save
from triptych.models.generation.search import Greedy
from triptych.system.growing_text import GrowingText

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ raise_exception('no tools') }}{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
MESSAGES = [{"role": "system", "content": TEXTS[1]}, {"role": "user", "content": TEXTS[0]}]


@pytest.fixture(scope="module")
def folder(checkpoints, tmp_path_factory):
    """Both its tokenizer and its template put a BOS first."""
    folder = shutil.copytree(checkpoints["gpt2"], tmp_path_factory.mktemp("chat") / "gpt2")
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def transformers_answer(folder, messages):
    model, tokenizer = load_reference(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    prompt = torch.tensor([ids])
    return model.generate(prompt, attention_mask=torch.ones_like(prompt))[0, len(ids) :].tolist()


def test_messages_give_transformers_tokens_after_exactly_one_bos(folder, tmp_path):
    whole, last = (transformers_answer(folder, each) for each in (MESSAGES, MESSAGES[1:]))
    save(load(folder, "numpy"), tmp_path / "saved")
    for loaded in (load(folder, "numpy"), load(tmp_path / "saved", "numpy")):
        bos, ids = loaded.tokenizer.encode("A").ids[0], loaded.tokenizer.encode_chat(MESSAGES)
        assert (ids[0], ids.count(bos)) == (bos, 1)
        assert [result.tokens for result in loaded.stream(MESSAGES)] == [whole]
        assert [x.tokens for x in loaded.stream([MESSAGES, TEXTS[0]], chat=True)] == [whole, last]
    run = run_cli("generate", folder, "--impl", "numpy", "--chat", "--text", TEXTS[0], "--json")
    assert run.json["tokens"] == last


def test_a_call_of_a_tool_needs_no_content(folder):
    messages = [*MESSAGES, {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}]
    expected = transformers_answer(folder, messages)
    assert next(load(folder, "numpy").stream(messages)).tokens == expected


def test_a_cut_prompt_keeps_its_bos_and_its_end(folder):
    encoding = load(folder, "numpy").tokenizer.encode(TEXTS[2])
    assert encoding.cut_start(3) == [encoding.ids[0], *encoding.ids[-2:]]


def test_what_is_no_conversation_is_refused(folder, checkpoints):
    loaded = load(folder, "numpy")
    with pytest.raises(InputError, match="a role and a content"):
        loaded.generate([{"content": "A"}])
    with pytest.raises(InputError, match=r"chat template fails.*no tools"):
        loaded.generate([{"role": "tool", "content": "A"}])
    run_cli("generate", checkpoints["gpt2"], "--chat", "--text", "A").assert_refused("no chat")


def test_one_prompt_is_printed_before_its_last_token_is_chosen(checkpoints, monkeypatch):
    seen, advance = [], Greedy.advance

    def noting_the_output(search, logits):
        seen.append(sys.stdout.getvalue())
        return advance(search, logits)

    monkeypatch.setattr(Greedy, "advance", noting_the_output)
    flags = ("--impl", "numpy", "--text", "A child", "--no-repeat-ngram-size", 1)
    run = run_cli("generate", checkpoints["marian"], *flags, "--min-new-tokens", 15)
    assert len(set(seen)) > 5
    assert all(run.out.startswith(part) for part in seen)
    in_a_batch = run_cli(
        "generate", checkpoints["marian"], *flags, "--min-new-tokens", 15, "--text", ""
    )
    assert in_a_batch.out == run.out + "\n"


@pytest.mark.parametrize(("is_terminal", "newline"), [(True, "\n"), (False, "\\n")])
def test_half_a_character_waits_and_escapes_stay_text(is_terminal, newline):
    file = io.StringIO()
    file.isatty = lambda: is_terminal
    shown = GrowingText(file)
    for text in ("a", "a\ufffd", "a\ufffd", "a雪", "a雪 ", "a雪 ", "a雪.\n", "a雪.\n\x1b"):
        shown.grow(text)
    shown.finish("a雪.\n\x1b[2J")
    assert file.getvalue() == f"a雪.{newline}\\x1b[2J\n"
