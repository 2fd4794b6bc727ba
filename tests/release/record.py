"""Record what `program.py` observes. Run it with the released commit first on the path:

git worktree add ../release 12c6f0a
PYTHONPATH=../release .venv/bin/python tests/release/record.py [USE ...]
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from program import USES

RECORDED = Path(__file__).resolve().with_name("recorded.jsonl")


def main(wanted):
    lines = [json.loads(line) for line in RECORDED.read_text("utf-8").splitlines()]
    kept = {name: [x for x in lines if x[0] == name] for name, *_ in lines}
    first_variants = {name.partition("-")[0]: use for name, (use, _) in reversed(USES.items())}
    for name in wanted or first_variants:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            observed = json.loads(json.dumps(first_variants[name]()), parse_float=shortened)
        kept[name] = [[name, key, value] for key, value in sorted(observed.items())]
    rows = (row for name in sorted(kept) for row in kept[name])
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    RECORDED.write_text(text, "utf-8")


def shortened(number):
    return float(f"{float(number):.7g}")


if __name__ == "__main__":
    main(sys.argv[1:])
