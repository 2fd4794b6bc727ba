"""The concepts that the implementations are read by. Their words are in the two TOML files."""

import re
import tomllib
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any, Self

import jinja2
from pydantic import BaseModel, ConfigDict

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.layers import layer_groups

# What a condition may ask about: the config's fields and properties.
_FACTS = [
    *TransformerConfig.model_fields,
    *(name for name, member in vars(TransformerConfig).items() if isinstance(member, property)),
]
_compile = cache(jinja2.Environment(undefined=jinja2.StrictUndefined).compile_expression)


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    when: str = "true"
    page_only: bool = False


class Equation(Entry):
    label: str
    tex: str


class Code(Entry):
    name: str | dict[str, str]  # by implementation, if they do not all have the same
    notes: dict[str, str] = {}  # by implementation
    folded: str = "false"
    only: str = ""
    absent: dict[str, str] = {}

    @property
    def title(self) -> str:
        name = self.name if isinstance(self.name, str) else next(iter(self.name.values()))
        return name.partition(".")[2]

    @property
    def owner(self) -> str:
        return self.title.partition(".")[0]


class Concept(Entry):
    name: str
    aliases: list[str] = []
    title: str
    paper: str = ""
    problem: str
    summary: str
    equations: list[Equation]
    code: list[Code]
    steps: str = ""
    measured: str = ""
    against: tuple[str, str] | None = None
    shapes: list[tuple[str, str, str]] = []
    part: str | None = None
    settings: list[str] = []
    figure: tuple[str, str] | None = None
    changes: str | None = None

    def keeping(self, is_kept: Callable[[Entry], bool]) -> Self:
        equations, code = ([*filter(is_kept, x)] for x in (self.equations, self.code))
        return self.model_copy(update={"equations": equations, "code": code})

    def as_in(self, config: TransformerConfig) -> Self:
        return self.keeping(lambda entry: holds(f"({self.when}) and ({entry.when})", config))

    def covers(self, step: str, config: TransformerConfig) -> bool:
        """Whether a traced step is outside the layers, or in one that has this part."""
        index = re.search(r"\.layers\.(\d+)", step)
        return not index or bool(evaluate(self.when, config.of_layer(int(index[1]))))


def _read_concepts(file: str) -> dict[str, Concept]:
    text = (resources.files("triptych.page") / file).read_text(encoding="utf-8")
    return {name: Concept(name=name, **table) for name, table in tomllib.loads(text).items()}


CONCEPTS = _read_concepts("concepts.toml") | _read_concepts("concepts_modern.toml")


def find_concept(name: str) -> Concept:
    """By its name, by another that people use, or by a start that no other name has."""
    key = re.sub("[_ ]", "-", str(name).lower())
    named = {x: concept for concept in CONCEPTS.values() for x in (concept.name, *concept.aliases)}
    started = [concept for concept in CONCEPTS.values() if concept.name.startswith(key)]
    if key not in named and len(started) != 1:
        known = ", ".join(CONCEPTS)
        raise InputError(f"no concept {name!r}{did_you_mean(key, named)}: there are {known}")
    return named.get(key) or started[0]


def evaluate(expression: str, config: TransformerConfig) -> Any:
    facts = {name: getattr(config, name) for name in _FACTS}
    return _compile(expression, undefined_to_none=False)(facts)


def layers_of(config: TransformerConfig, condition: str) -> list[TransformerConfig]:
    """Each kind of layer has a config of its own. These are the ones of which it is true."""
    groups = (group for stack in config.stacks for group in layer_groups(config, stack))
    return [x.layer.config for x in groups if evaluate(condition, x.layer.config)]


def holds(condition: str, config: TransformerConfig) -> bool:
    return bool(layers_of(config, condition))


def concepts_of(config: TransformerConfig) -> list[Concept]:
    """The concepts that a model has, each with the equations and the code that are true of it."""
    return [concept.as_in(config) for concept in CONCEPTS.values() if holds(concept.when, config)]
