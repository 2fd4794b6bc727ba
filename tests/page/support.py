"""What the report's tests share: awkward input, and a way to read a page without a browser."""

import base64
import json
from html.parser import HTMLParser

import numpy as np

MARKUP = "<script>alert(1)</script>"
TEXT = f'猫 {MARKUP} [b]$x$ "&amp;'
NAME = "<img src=x onerror=alert(1)> [red]模型"

_VOID = {"meta", "link", "br", "img"}


class Element:
    def __init__(self, tag, attributes=()):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    @property
    def text(self):
        return "".join(x if isinstance(x, str) else x.text for x in self.children)

    @property
    def words(self):
        return " ".join(self.text.split())

    def walk(self):
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.walk()

    def all(self, name):
        """By "tag", ".class" or "#id"."""
        return [element for element in self.walk() if name in element._names()]

    def one(self, name):
        [element] = self.all(name)
        return element

    def _names(self):
        classes = (f".{name}" for name in self.attributes.get("class", "").split())
        return [self.tag, f"#{self.attributes.get('id')}", *classes]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, attributes)
        self.open[-1].children.append(element)
        if tag not in _VOID:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parse(html):
    parser = _Parser()
    parser.feed(html)
    [document] = parser.open
    return document


def read_page(path):
    return parse(path.read_text(encoding="utf-8"))


def rows_of(result):
    """The cells of the tables that a notebook shows for a result."""
    document = parse(result._repr_html_())
    return [[cell.words for cell in row.children] for row in document.all("tr")]


def decode_weights(encoded):
    levels = np.frombuffer(base64.b64decode(encoded), "<u2").astype(float)
    return np.where(levels == 0, 0, np.exp((1 - levels) / 1000))


def write_run(folder, lines):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
