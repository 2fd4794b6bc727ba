"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support import run_cli
from tests.tiny_checkpoints import edit_json
from triptych import InputError, load, load_config

MAIN, OLDER = "a" * 40, "b" * 40
COMMITS = {"main": MAIN, MAIN: MAIN, "refs/pr/1": OLDER, OLDER: OLDER}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit, self.content = COMMITS.get(unquote(revision)), b""
        if self.server.drops[name]:
            self.server.drops[name] -= 1
            return
        if self.server.refusal:
            return self.answer(*self.server.refusal)
        if repository != "tiny/model":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        path = self.server.folders[commit] / name
        if not path.is_file():
            return self.answer(404, self.server.not_found | {"X-Repo-Commit": commit})
        self.content = path.read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(self.content).hexdigest()})

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)
        if self.content:
            self.server.downloaded.append(self.path.rpartition("/")[2])

    def answer(self, status, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(self.content)}).items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    """Serves tiny/model: a GPT-2, and in a pull request a BERT with a BART in a subfolder."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folders = {MAIN: copy("gpt2"), OLDER: copy("bert")}
        copy("bart").rename(server.folders[OLDER] / "bart")
        server.downloaded, server.drops, server.refusal = [], Counter(), None
        server.not_found = {"X-Error-Code": "EntryNotFound"}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


@pytest.mark.parametrize(
    "not_found", [{"X-Error-Code": "EntryNotFound"}, {}], ids=["hub", "mirror"]
)
def test_downloads_are_few_and_serve_when_the_network_is_gone(hub, not_found):
    hub.not_found = not_found
    assert run_cli("count", "tiny/model").status == 0
    assert hub.downloaded == ["config.json"]
    generate = ("generate", "tiny/model", "--impl", "numpy", "--text", "A child", "--json")
    online = run_cli(*generate).json

    hub.shutdown()
    hub.server_close()
    assert run_cli(*generate).json == online
    run = run_cli("count", "tiny/other")
    run.assert_refused("tiny/other", "no network")
    assert len(run.err.splitlines()) == 1


def test_what_transformers_has_cached_opens_offline(hub, monkeypatch):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download("tiny/model", name)  # and it asks for no more
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    expected = load(hub.folders[MAIN], "numpy").generate("A child")
    assert load("tiny/model", "numpy").generate("A child") == expected


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json"])
def test_a_dropped_request_is_never_taken_for_a_missing_file(hub, file):
    edit_json(hub.folders[MAIN] / "generation_config.json", num_beams=4)
    hub.drops[file] = 1000
    with pytest.raises(InputError, match=f"cannot tell whether tiny/model has {file}"):
        load("tiny/model", "numpy")
    hub.drops[file] = 1
    assert load("tiny/model", "numpy").settings.num_beams == 4
    assert file in hub.downloaded


def test_a_revision_and_a_subfolder_are_part_of_the_name(hub, checkpoints):
    bert, bart = (load_config(checkpoints[family]) for family in ("bert", "bart"))
    assert load_config("tiny/model@refs/pr/1") == bert
    assert load_config(f"tiny/model/bart@{OLDER}") == bart
    loaded = load("tiny/model", "numpy", revision="refs/pr/1", subfolder="bart")
    assert loaded.generate("A") == load(checkpoints["bart"], "numpy").generate("A")
    assert load(hub.folders[OLDER], "numpy", subfolder="bart").config == bart
    run_cli("count", "tiny/model@v9").assert_refused("tiny/model has no revision 'v9'")
    run_cli("count", "tiny/model/bart").assert_refused("tiny/model/bart has no config.json")


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "or it is private and needs `hf auth login`"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "your token"),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ((503, {}), "HTTP 503"),
    ],
)
def test_the_hubs_refusal_is_named(hub, refusal, words):
    hub.refusal = refusal
    run_cli("count", "tiny/model").assert_refused(words)


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file is in its place")
    run_cli("count", "tiny/model").assert_refused("cannot write", tmp_path / "cache")
