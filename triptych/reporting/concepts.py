"""The concepts that the implementations are read by. Their words are in concepts.toml."""

import tomllib
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Equation:
    label: str
    tex: str
    when: dict[str, list[Any]] = field(default_factory=dict)

    def is_chosen_by(self, config: TransformerConfig) -> bool:
        """Whether this is one of several alternatives, and the one that the config uses."""
        return any(getattr(config, name) in values for name, values in self.when.items())


@dataclass(frozen=True)
class Concept:
    name: str
    title: str
    summary: str
    equations: list[Equation]
    notes: dict[str, str]  # by implementation
    code: list[str]
    more: list[str] = field(default_factory=list)
    steps: str | None = None


def _read_concepts() -> dict[str, Concept]:
    text = (resources.files("triptych.reporting") / "concepts.toml").read_text(encoding="utf-8")
    return {
        name: Concept(name, equations=[Equation(**x) for x in table.pop("equations")], **table)
        for name, table in tomllib.loads(text).items()
    }


CONCEPTS = _read_concepts()


def find_concept(name: str) -> Concept:
    key = str(name).lower().replace("_", "-")
    if key not in CONCEPTS:
        known = ", ".join(CONCEPTS)
        raise InputError(f"no concept {name!r}{did_you_mean(key, CONCEPTS)}: there are {known}")
    return CONCEPTS[key]
