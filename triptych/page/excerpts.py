"""Definitions, cut by name from the installed source. No implementation is imported."""

import ast
import importlib.util
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pygments.lexers.python import PythonLexer
from pygments.token import Token

_parse = cache(ast.parse)
_KINDS = {
    Token.Comment: "comment",
    Token.String.Doc: "comment",
    Token.String: "string",
    Token.Number: "number",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Decorator: "keyword",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
}


@dataclass(frozen=True)
class Line:
    runs: list[tuple[str, str]]  # a kind to highlight it as ("" for none), and the text

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.runs)

    @property
    def indent(self) -> int:
        return len(self.text) - len(self.text.lstrip())


@dataclass(frozen=True)
class Excerpt:
    file: str
    first_line: int
    source: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.first_line}"

    def lines(self) -> list[Line]:
        lines = [Line([])]
        for token, text in PythonLexer(ensurenl=False).get_tokens(self.source):
            kind = next((kind for parent, kind in _KINDS.items() if token in parent), "")
            for index, piece in enumerate(text.split("\n")):
                if index:
                    lines.append(Line([]))
                if piece:
                    lines[-1].runs.append((kind, piece))
        return lines


def package_folder(impl: str) -> Path:
    spec = importlib.util.find_spec(f"impl_{impl}")
    assert spec and spec.origin
    return Path(spec.origin).parent


def find_excerpt(impl: str, definition: str) -> Excerpt:
    """`definition` is "file.name" or "file.Class.method", such as "modern/rotary.Rotary"."""
    module, *names = definition.split(".")
    file = f"impl_{impl}/{module}.py"
    source = (package_folder(impl) / f"{module}.py").read_text(encoding="utf-8")
    body = _parse(source).body
    for name in names:
        wanted = (name, "__call__") if name == "forward" else (name,)
        node = next((node for node in body if _name(node) in wanted), None)
        if node is None:
            raise LookupError(f"{file} does not define {'.'.join(names)}")
        body = getattr(node, "body", [])
    assert node is not None
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    lines = source.split("\n")[first - 1 : node.end_lineno]
    return Excerpt(file, first, textwrap.dedent("\n".join(lines)))


def find_aliases(impl: str, excerpts: Iterable[Excerpt]) -> list[Excerpt]:
    """The short names, such as `Mask`, that these excerpts' files define or import for them."""
    found: dict[Excerpt, None] = {}
    for excerpt in excerpts:
        used = {text for line in excerpt.lines() for _, text in line.runs}
        own = excerpt.file.partition("/")[2].removesuffix(".py")
        homes = dict.fromkeys(_assigned(impl, own), own)
        for node in _statements(impl, own):
            if isinstance(node, ast.ImportFrom) and node.module:
                module = node.module.removeprefix(f"impl_{impl}.").replace(".", "/")
                homes |= {x.name: module for x in node.names if x.name in _assigned(impl, module)}
        found |= {find_excerpt(impl, f"{homes[x]}.{x}"): None for x in homes if x in used}
    return list(found)


def _assigned(impl: str, module: str) -> list[str]:
    return [_name(x) for x in _statements(impl, module) if isinstance(x, ast.Assign)]


def _statements(impl: str, module: str) -> list[ast.stmt]:
    file = package_folder(impl) / f"{module}.py"
    return _parse(file.read_text(encoding="utf-8")).body if file.is_file() else []


def _name(node: ast.stmt) -> str:
    match node:
        case ast.AnnAssign(target=name) | ast.Assign(targets=[name]):
            return ast.unparse(name)
    return getattr(node, "name", "")
