"""The concepts that the implementations are read by. Their words are in the two TOML files."""

import re
import tomllib
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Self

import jinja2
from pydantic import BaseModel, ConfigDict

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.layers import layer_groups

Facts = Mapping[str, object]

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

    @property
    def title(self) -> str:
        name = self.name if isinstance(self.name, str) else next(iter(self.name.values()))
        return name.partition(".")[2]


class Concept(Entry):
    name: str
    aliases: list[str] = []
    title: str
    paper: str = ""
    summary: str
    equations: list[Equation]
    code: list[Code]
    steps: str | None = None
    measured: str = ""
    caveat: tuple[str, str] | None = None
    shapes: list[tuple[str, str, str]] = []
    part: str | None = None
    settings: list[str] = []
    figure: tuple[str, str] | None = None
    changes: str | None = None

    def keeping(self, is_kept: Callable[[Entry], bool]) -> Self:
        equations, code = ([*filter(is_kept, x)] for x in (self.equations, self.code))
        return self.model_copy(update={"equations": equations, "code": code})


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


def facts_of(config: TransformerConfig) -> Facts:
    """What a condition may ask about: the config's fields and properties, and a few more."""
    properties = [name for name, x in vars(TransformerConfig).items() if isinstance(x, property)]
    layers = [group.layer for stack in config.stacks for group in layer_groups(config, stack)]
    is_adjusted = config.attention_scale or config.attention_cap or config.positions == "relative"
    return {
        **config.model_dump(),
        **{name: getattr(config, name) for name in properties},
        "has_window": any(layer.config.window for layer in layers),
        "has_experts": any(layer.config.num_experts for layer in layers),
        "has_modern_layers": config.is_modern and not config.normalizes_sums,
        "has_modern_attention": config.is_modern,
        "has_papers_scores": not is_adjusted,
    }


def holds(condition: str, facts: Facts) -> bool:
    return bool(_compile(condition, undefined_to_none=False)(facts))


def concepts_of(config: TransformerConfig) -> list[Concept]:
    """The concepts that a model has, each with the equations and the code that are true of it."""
    facts = facts_of(config)
    present = (concept for concept in CONCEPTS.values() if holds(concept.when, facts))
    return [concept.keeping(lambda entry: holds(entry.when, facts)) for concept in present]
