"""Record what a release's program observes. Run it with that commit first on the path:

git worktree add ../release ab6f73f
PYTHONPATH=../release:../release/shared:tests .venv/bin/python -Pm release.record ab6f73f [USE ...]

Then put the right verdicts back under `wrong_verdicts`, and the errors under `check`, which are
recorded as the present error rule measures them.
"""

import contextlib
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path


def main(release, *wanted):
    program = import_module(f".program_{release}", __package__)
    file = Path(program.__file__).resolve().with_suffix(".jsonl")
    lines = [json.loads(line) for line in file.read_text("utf-8").splitlines()]
    kept = {name: [x for x in lines if x[0] == name] for name, *_ in lines}
    uses = {name.partition("-")[0]: use for name, (use, _) in reversed(program.USES.items())}
    for name in wanted or uses:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            observed = json.loads(json.dumps(uses[name]()), parse_float=shortened)
        kept[name] = [[name, key, value] for key, value in sorted(observed.items())]
        rows = (row for name in sorted(kept) for row in kept[name])
        text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        file.write_text(text, "utf-8")


def shortened(number):
    return float(f"{float(number):.7g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
