"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import Run


@pytest.fixture
def hub(checkpoints):
    """Serves the tiny GPT-2 as tiny/gpt2, and notes which files were downloaded."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = checkpoints["gpt2"] / self.path.rpartition("/")[2]
            known = self.path.startswith("/tiny/gpt2/resolve/")
            self.content = path.read_bytes() if known and path.is_file() else b""
            self.send_response(200 if self.content else 404)
            if not self.content:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(self.content).hexdigest())
            self.send_header("Content-Length", len(self.content))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)
            if self.content:
                server.downloaded.append(self.path.rpartition("/")[2])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloaded = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_downloads_are_few_and_serve_when_the_network_is_gone(hub, tmp_path):
    def triptych(*arguments):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        env |= {"no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "triptych", *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return Run(done.returncode, done.stdout, done.stderr)

    assert triptych("count", "tiny/gpt2").status == 0
    assert hub.downloaded == ["config.json"]
    triptych("count", "tiny/gtp2").assert_refused("'tiny/gtp2' is no preset, file, folder or hub")
    generate = ("generate", "tiny/gpt2", "--impl", "numpy", "--text", "A child", "--json")
    online = triptych(*generate).json

    hub.shutdown()
    hub.server_close()
    assert triptych(*generate).json == online
    run = triptych("count", "tiny/other")
    run.assert_refused("tiny/other", "no network")
    assert len(run.err.splitlines()) == 1
