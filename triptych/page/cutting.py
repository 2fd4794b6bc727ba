"""Cutting a definition down: to what one model runs, and to the lines of one idea.

The three implementations mirror each other, so NumPy's modules settle the conditions of all three.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import chain, groupby

Scope = Mapping[str, object]  # what names such as `self` and `config` may stand for

_INDENT = "    "


def without_dead_branches(source: str, scopes: Sequence[Scope]) -> str:
    """A condition that comes out the same in all the scopes is replaced by what it chooses."""
    return "\n".join(_Pruner(source, scopes).text(ast.parse(source).body[0]))


def own_lines(source: str, pattern: str) -> str:
    """The statements that match, under the names of the definitions that they are in."""
    lines = source.split("\n")

    def kept(node: ast.stmt) -> list[str]:
        own, margin = lines[node.lineno - 1 : node.end_lineno], " " * node.col_offset
        if not isinstance(node, ast.ClassDef | ast.FunctionDef):
            return own if re.search(pattern, "\n".join(own)) else []
        inner = [kept(x) for x in node.body[bool(ast.get_docstring(node)) :]]
        runs = ["\n".join(chain(*run)) for is_kept, run in groupby(inner, bool) if is_kept]
        header = own[0] if isinstance(node, ast.ClassDef) else f"{margin}def {node.name}(...):"
        return [header, f"\n{margin}{_INDENT}...\n".join(runs)] if runs else []

    return "\n".join(kept(ast.parse(source).body[0]))


def _is_never_read(node: ast.stmt, words: list[str]) -> bool:
    names = ast.unparse(node.targets[0]).strip("()") if isinstance(node, ast.Assign) else ""
    return all(words.count(name) == 1 for name in names.split(", "))


class _Pruner(ast.NodeTransformer):
    """Works on the source's own lines, which keeps their comments and their layout."""

    def __init__(self, source: str, scopes: Sequence[Scope]) -> None:
        self._lines, self._scopes = source.split("\n"), scopes

    def text(self, node: ast.stmt) -> list[str]:
        """Without its indentation, and after the comments above it."""
        whole = self._slice(node, node.end_lineno)
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.If | ast.For | ast.With):
            settled = ast.unparse(self.visit(deepcopy(node)))
            return whole if settled == ast.unparse(node) else [settled.replace("'", '"')]
        header = self._slice(node, self._start(node.body[0]))
        text = header + self._block(node.body)
        if otherwise := list(self._live(getattr(node, "orelse", []))):
            is_elif = otherwise[0].col_offset == node.col_offset
            text += self.text(otherwise[0]) if is_elif else ["else:", *self._block(otherwise)]
        if text != whole and isinstance(node, ast.ClassDef | ast.FunctionDef):
            # Its docstring tells of all the branches.
            body = node.body[bool(ast.get_docstring(node)) :]
            words = re.findall(r"\w+", "\n".join(text))
            text = header + self._block([x for x in body if not _is_never_read(x, words)])
        return text

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if (holds := self._settle(ast.unparse(node.test))) is None:
            return self.generic_visit(node)
        return self.visit(node.body if holds else node.orelse)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Constant(None) if self._is_absent(node) else self.generic_visit(node)

    def _block(self, body: list[ast.stmt]) -> list[str]:
        texts = (re.sub("^elif ", "if ", "\n".join(self.text(x))) for x in self._live(body))
        text = "\n".join(texts).lstrip("\n") or "pass"
        return [line and _INDENT + line for line in text.split("\n")]

    def _live(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for node in body:
            for statement in self._in_place_of(node):
                yield statement
                if isinstance(statement, ast.Return):
                    return

    def _in_place_of(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.If() if (holds := self._settle(ast.unparse(node.test))) is not None:
                return list(self._live(node.body if holds else node.orelse))
            case ast.Match():
                for case in node.cases:
                    if self._settle(f"{ast.unparse(node.subject)} == {ast.unparse(case.pattern)}"):
                        return case.body
            case ast.Assign(targets=[name]) | ast.AnnAssign(target=name) if self._is_absent(name):
                return []
        return [node]

    def _is_absent(self, node: ast.expr) -> bool:
        name = ast.unparse(node)
        return bool(re.fullmatch(r"self\.\w+", name) and self._settle(f"{name} is None"))

    def _settle(self, condition: str) -> bool | None:
        """None if the scopes differ, or if it depends on a call's arguments."""
        code = compile(condition, "<condition>", "eval")
        try:
            results = {bool(eval(code, {"__builtins__": {}}, x)) for x in self._scopes}
        except (NameError, AttributeError):
            return None
        return results.pop() if len(results) == 1 else None

    def _start(self, node: ast.stmt) -> int:
        first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))) - 1
        while first and self._lines[first - 1].lstrip()[:1] in ("", "#"):
            first -= 1
        return first

    def _slice(self, node: ast.stmt, end: int | None) -> list[str]:
        return [line[node.col_offset :] for line in self._lines[self._start(node) : end]]
