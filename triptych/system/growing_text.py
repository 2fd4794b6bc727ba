"""Printing a text while it is still being generated."""

from os.path import commonprefix
from typing import TextIO

from triptych.system.terminal import printable

# Half a character, and what a tokenizer may still join to the next word.
_UNSETTLED = "\N{REPLACEMENT CHARACTER} '"


class GrowingText:
    """A terminal is shown the text's own lines. Anywhere else, a text stays on one line."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._printed, self._previous = file, "", ""

    def grow(self, text: str) -> None:
        """Print what the last token left unchanged."""
        settled = commonprefix([self._previous, text]).rstrip(_UNSETTLED)  # noqa: RUF071
        self._previous = text
        if settled.startswith(self._printed):
            self._print(settled)

    def finish(self, text: str) -> None:
        if not text.startswith(self._printed):  # later tokens changed it: start afresh
            print(file=self._file)
            self._printed = ""
        self._print(text)
        print(file=self._file, flush=True)
        self._printed = self._previous = ""

    def _print(self, text: str) -> None:
        new, self._printed = text[len(self._printed) :], text
        lines = new.split("\n") if self._file.isatty() else [new]
        print("\n".join(map(printable, lines)), end="", file=self._file, flush=True)
