"""What many test files use."""

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from triptych.cli import main
from triptych.system.config_files import make_config, read_table
from triptych_specs.presets import PRESETS

ROOT = Path(__file__).parent.parent


def preset(name):
    return make_config(read_table(PRESETS[name]))


TINY = preset("tiny")


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def assert_refused(self, *words):
        """Exit status 2, and a last line on standard error that holds all the words."""
        assert self.status == 2, self.out + self.err
        line = self.err.splitlines()[-1]
        assert line.startswith("error: ")
        for word in words:
            assert str(word) in line


def run_cli(*arguments):
    """Run the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exit_info,
    ):
        main([str(argument) for argument in arguments])
    return Run(exit_info.value.code, out.getvalue(), err.getvalue())


@contextlib.contextmanager
def compilations():
    """A list that gains an item each time that XLA compiles."""
    import jax

    seen = []

    def listen(event, duration, **_):
        seen.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
