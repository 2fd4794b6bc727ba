"""An equation in TeX, as MathML for the page and as plain text for the terminal."""

import re
from dataclasses import dataclass
from html import unescape
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markupsafe import Markup


@dataclass(frozen=True)
class Typeset:
    mathml: Markup
    text: str


def typeset(tex: str) -> Typeset:
    """Unlike in TeX, a run of letters is one name, and a space is kept."""
    tex = re.sub(r"(?<![\\a-z])[A-Za-z]{2,}", r"\\text{\g<0>}", tex).replace(" ", r"\,")
    math = convert_to_element(tex)
    math.attrib = {"displaystyle": "true"}
    for element in math.iter():
        element.text = unescape(element.text or "")
        if element.tag == "mi" and not element.text.isalpha():  # such as ←, typed as itself
            element.tag = "mo"
    source = ElementTree.tostring(math, "unicode", short_empty_elements=False)
    return Typeset(Markup(source), _text(math))


def _text(element: Element) -> str:
    parts = [_text(child) for child in element]
    match element.tag:
        case "mspace":
            return " "
        case "msqrt":
            return f"√{_grouped(''.join(parts))}"
        case "mfrac":
            return " / ".join(_grouped(part) if _is_sum(part) else part for part in parts)
        case "msub" | "msup" | "msubsup":
            signs = "^" if element.tag == "msup" else "_^"
            return parts[0] + "".join(map(str.__add__, signs, map(_grouped, parts[1:])))
    return (element.text or "") + "".join(parts)


def _grouped(text: str) -> str:
    return text if re.fullmatch(r"\w+", text) else f"({text})"


def _is_sum(text: str) -> bool:
    """Whether it has a plus or a minus outside all brackets."""
    signs = (text[: sign.start()] for sign in re.finditer("[+−]", text))
    return any(before.count("(") == before.count(")") for before in signs)
