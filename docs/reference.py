"""Writes reference.md from the public functions' signatures and docstrings: `make reference`."""

import inspect
import textwrap
from pathlib import Path

import impl_torch
import triptych
from triptych.models.load import LoadedModel

INTRODUCTION = """# Reference

Every public name, from its signature and its docstring. `make reference` writes this page.
Unless an entry says otherwise, a `model` is a preset, a config or its file, a checkpoint folder or
a Hugging Face id, and `overrides` changes its [fields](config.md). `progress` is called with a line
of text before each stage. A tool's result can be printed, and `to_dict()` gives its JSON.
"""


def spelled(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without its type, and with `...` for a default that is a function."""
    default = parameter.default
    if inspect.isfunction(default):
        default = ...
    return parameter.replace(annotation=parameter.empty, default=default)


def entry(name: str, member: object) -> str:
    """A class's fields and methods are described elsewhere."""
    call = ""
    if inspect.isroutine(member):
        parameters = [x for x in inspect.signature(member).parameters.values() if x.name != "self"]
        signature = str(inspect.Signature([*map(spelled, parameters)])).replace("Ellipsis", "...")
        call = textwrap.fill(name + signature, 100, subsequent_indent="    ")
        call = f"```py\n{call}\n```\n\n"
    return f"### {name}\n\n{call}{inspect.getdoc(member) or ''}".rstrip() + "\n"


def page() -> str:
    methods = [k for k, x in vars(LoadedModel).items() if inspect.isfunction(x) and k[0] != "_"]
    sections = {
        "triptych": (triptych, triptych.__all__),
        "A loaded model": (LoadedModel, methods),
        "impl_torch, whose names impl_flax and impl_numpy share": (impl_torch, impl_torch.__all__),
    }
    parts = [INTRODUCTION]
    for title, (owner, names) in sections.items():
        parts += [f"## {title}\n", *(entry(name, getattr(owner, name)) for name in names)]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
