r"""One small notation, written as MathML for the page and as plain text for the terminal.

It is the corner of TeX that the concepts need: `_`, `^`, braces, `\frac` and `\sqrt`. A run of
letters is one name.
"""

import re
from dataclasses import dataclass

from markupsafe import Markup, escape

_TOKEN = re.compile(r"\\[a-z]+|[^\W\d_]+|\d+(?:\.\d+)?|.")
_SCRIPTS = {"_": "msub", "^": "msup"}


@dataclass(frozen=True)
class Typeset:
    mathml: Markup
    text: str


def typeset(tex: str) -> Typeset:
    row = _row(_TOKEN.findall(tex), closing=None)
    return Typeset(Markup('<math displaystyle="true">{}</math>').format(row.mathml), row.text)


def _row(tokens: list[str], closing: str | None) -> Typeset:
    """Consume tokens up to and including `closing`."""
    parts: list[Typeset] = []
    while tokens and (token := tokens.pop(0)) != closing:
        if token in _SCRIPTS:
            base, script = parts.pop(), _atom(tokens.pop(0), tokens)
            text = f"{base.text}{token}{_grouped(script)}"
            parts.append(_element(_SCRIPTS[token], text, base, script))
        elif token == " ":  # operators bring their own space, but factors need some between them
            beside = (parts[-1].text[-1], tokens[0][0])
            factors = all(character.isalnum() or character in ")\\" for character in beside)
            parts.append(Typeset(Markup('<mspace width=".2em"></mspace>' * factors), " "))
        else:
            parts.append(_atom(token, tokens))
    return _element("mrow", "".join(part.text for part in parts), *parts)


def _atom(token: str, tokens: list[str]) -> Typeset:
    if token == "{":
        return _row(tokens, "}")
    if token in "([":  # in a row of their own, brackets grow to fit just what they hold
        closing = ")" if token == "(" else "]"
        inside = _row(tokens, closing)
        tall = "<mfrac>" in inside.mathml
        fence = Markup("<mo>{}</mo>" if tall else '<mo stretchy="false">{}</mo>')
        left, right = (Typeset(fence.format(x), x) for x in (token, closing))
        return _element("mrow", f"{token}{inside.text}{closing}", left, inside, right)
    if token == r"\frac":
        above, below = (_atom(tokens.pop(0), tokens) for _ in range(2))
        terms = (f"({x.text})" if _is_sum(x.text) else x.text for x in (above, below))
        return _element("mfrac", " / ".join(terms), above, below)
    if token == r"\sqrt":
        inside = _atom(tokens.pop(0), tokens)
        return _element("msqrt", f"√{_grouped(inside)}", inside)
    tag = "mn" if token[0].isdigit() else "mi" if token.isalpha() else "mo"
    return _element(tag, token, Typeset(escape(token), token))


def _element(tag: str, text: str, *children: Typeset) -> Typeset:
    inside = Markup().join(child.mathml for child in children)
    return Typeset(Markup("<{0}>{1}</{0}>").format(tag, inside), text)


def _grouped(part: Typeset) -> str:
    return part.text if re.fullmatch(r"\w+", part.text) else f"({part.text})"


def _is_sum(text: str) -> bool:
    """Whether it has a plus or a minus outside all brackets."""
    signs = (text[: sign.start()] for sign in re.finditer("[+−]", text))
    return any(before.count("(") == before.count(")") for before in signs)
